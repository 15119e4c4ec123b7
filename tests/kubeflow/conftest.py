import json

import pytest


@pytest.fixture
def write_runtimes(tmp_path):
    """Writes Kubeflow manifests, from names to images, and gives their folder."""

    def write(images):
        folder = tmp_path / "runtimes"
        folder.mkdir(exist_ok=True)
        for name, image in images.items():
            pod = {"spec": {"containers": [{"name": "node", "image": image}]}}
            nodes = {"name": "node", "template": {"spec": {"template": pod}}}
            manifest = {
                "apiVersion": "trainer.kubeflow.org/v1alpha1",
                "kind": "ClusterTrainingRuntime",
                "metadata": {"name": name, "labels": {"trainer.kubeflow.org/framework": "torch"}},
                "spec": {"mlPolicy": {"numNodes": 1, "torch": {}}, "template": {"spec": {"replicatedJobs": [nodes]}}},
            }
            (folder / f"{name}.yaml").write_text(json.dumps(manifest))
        return folder

    return write
