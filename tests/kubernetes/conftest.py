import uuid

import pytest

from support import cluster


@pytest.fixture
def create(site):
    """Makes an object of the test's own, under a new name, and gives that name."""
    made = []

    def create(kind, api_version="v1", namespace=cluster.NAMESPACE, name=None, **fields):
        name = name or f"test-{uuid.uuid4().hex[:10]}"
        made.append(cluster.ensure(cluster.manifest(kind, name, api_version) | fields, namespace))
        return name

    yield create
    for path in reversed(made):
        site.api.find("DELETE", path)


@pytest.fixture
def own_namespace(create):
    """The name of a new namespace, and the backend's settings for it."""
    name = create("Namespace")
    return name, {"kubeconfig": cluster.account(name), "storage_claim": None, "output_root": None}
