"""States that a healthy one-node cluster cannot be brought into, and the settings."""

import pytest
from pydantic import ValidationError

from prefect_trainer.engines.kubernetes import states
from prefect_trainer.engines.kubernetes.manifests import merged
from prefect_trainer.spec.kubernetes import KubernetesSettings
from support.docs import ROOT


def pod(state=None, deleted=None, **status):
    containers = [{"name": "node", "image": "big:1", "state": state}] if state else []
    return {"metadata": {"deletionTimestamp": deleted}, "status": {"containerStatuses": containers, **status}}


def test_an_eviction_for_pressure_is_an_end_from_outside_whatever_the_exit_code():
    evicted = pod({"terminated": {"exitCode": 1}}, phase="Failed", reason="Evicted", message="low on disk")
    state = states.of_pod(evicted, "", 0)
    assert (state.phase, state.exit_code, state.reason) == ("exited", None, "Evicted: low on disk")


def test_a_deleted_pod_whose_machine_is_silent_is_given_up_only_when_long_overdue():
    stuck = pod({"running": {}}, deleted="1970-01-01T00:01:00Z", phase="Running")
    assert [states.of_pod(stuck, "", now).phase for now in (70, 130)] == ["running", "exited"]


@pytest.mark.parametrize(
    ("cause", "phase"),
    [("429 Too Many Requests", "starting"), ("i/o timeout", "starting"), ("", "starting"), ("not found", "broken")],
)
def test_a_pull_is_waited_for_only_while_its_fault_may_pass(cause, phase):
    assert states.of_pod(pod({"waiting": {"reason": "ImagePullBackOff"}}), cause, 0).phase == phase


def test_a_missing_pod_is_gone_if_its_index_has_ended_and_else_still_to_come():
    job = {"spec": {}, "status": {"failedIndexes": "1,3-4"}}
    assert [index for index in range(6) if states.of_podless(job, index, "")] == [0, 2, 5]


def test_a_patch_merges_named_items_replaces_other_lists_and_removes_with_null():
    base = {"env": [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}], "args": ["a"], "gone": 1}
    patch = {"env": [{"name": "B", "value": "3"}, {"name": "C"}], "args": ["b"], "gone": None}
    env = [{"name": "A", "value": "1"}, {"name": "B", "value": "3"}, {"name": "C"}]
    assert merged(base, patch) == {"env": env, "args": ["b"]}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("namespace", "My Team"),
        ("gpu_resource", "gpu"),
        ("node_selector", {"pool": "two words"}),
        ("pod_patch", {"hostIPC": True}),
        ("output_root", "../up"),
        ("ttl", "1s"),
    ],
)
def test_a_bad_setting_is_refused_by_name(field, value):
    with pytest.raises(ValidationError, match=field):
        KubernetesSettings(**{field: value})


def test_every_setting_is_described_and_in_the_docs():
    page, fields = (ROOT / "docs/kubernetes.md").read_text(), KubernetesSettings.model_fields
    assert [name for name, field in fields.items() if not field.description or f"`{name}`" not in page] == []
