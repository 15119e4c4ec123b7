import json
import uuid

import pytest

from prefect_trainer import kubeflow as sdk
from prefect_trainer.state import records
from support import cluster


def wait_for_go():
    import os
    import time

    print("node", os.environ["TRAINER_NODE_RANK"], flush=True)
    while not os.path.exists("go"):
        time.sleep(0.1)


@pytest.mark.slow
@pytest.mark.on("kubernetes")
def test_a_runtime_of_the_cluster_runs_as_a_plain_job(site, write_runtimes, request):
    cluster.define_runtimes()
    runtime = f"test-{uuid.uuid4().hex[:10]}"
    manifest = json.loads((write_runtimes({runtime: site.image("python")}) / f"{runtime}.yaml").read_text())
    del manifest["spec"]["mlPolicy"]["torch"]
    path = cluster.ensure(manifest)
    request.addfinalizer(lambda: site.api.find("DELETE", path))
    config = sdk.KubernetesBackendConfig(config_file=site.backend.kubeconfig, storage_claim=cluster.CLAIM)
    client = sdk.TrainerClient(config)
    assert client.get_runtime(runtime) in client.list_runtimes()

    options = [sdk.Labels({"team": "vision"}), sdk.Annotations({"note": "free text"})]
    name = client.train(runtime, trainer=sdk.CustomTrainer(wait_for_go, num_nodes=2), options=options)
    assert next(client.get_job_logs(name, "node-1", follow=True)) == "node 1"
    (record,) = records.all_records()
    (job,) = site.objects("jobs", record.id)
    assert (job["metadata"]["labels"]["team"], job["metadata"]["annotations"]["note"]) == ("vision", "free text")
    step = client.get_job(name).steps[1]
    assert site.pod(record.id, "node-1")["metadata"]["name"].startswith(step.pod_name)
    (site.output(record.result()) / "work/go").touch()

    assert [step.status for step in client.wait_for_job_status(name).steps] == ["Succeeded", "Succeeded"]
    assert list(client.get_job_logs(name)) == ["node 0"]
    assert client.get_job_events(name)[-1].reason == "Succeeded"
    client.delete_job(name)
    with pytest.raises(RuntimeError, match="no job named"):
        client.get_job(name)
