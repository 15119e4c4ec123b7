"""Kubeflow's manifests as job files, with no operator."""

import json
from pathlib import Path

import pytest
import yaml

from prefect_trainer import Client, InvalidJob, Job
from prefect_trainer.spec.job import as_job
from support import frameworks

ALL_REDUCE = """
import torch, torch.distributed as d
d.init_process_group("gloo")
total = torch.tensor(d.get_rank() + 1); d.all_reduce(total)
print("sum", total.item()); d.barrier(); d.destroy_process_group()
"""


def replicas(count, pod=None, **container):
    return {"replicas": count, "template": {"spec": {"containers": [{"name": "main", **container}], **(pod or {})}}}


def manifest(kind, **spec):
    return {"apiVersion": "kubeflow.org/v1", "kind": kind, "metadata": {"name": "theirs"}, "spec": spec}


@pytest.mark.everywhere
@pytest.mark.on("docker", "kubernetes")
@pytest.mark.slow_on("kubernetes")
def test_a_pytorchjob_trains_and_what_is_not_applied_is_named(site):
    own = {"image": site.image("torch"), "command": ["python3", "-c"], "args": [ALL_REDUCE]}
    specs = {"Worker": replicas(1, **own), "Master": replicas(1, {"priorityClassName": "high"}, **own)}
    Path("job.yaml").write_text(yaml.safe_dump(manifest("PyTorchJob", pytorchReplicaSpecs=specs)))
    result = site.client().run("job.yaml")
    assert ([each.role for each in result.attempts[0].nodes], site.lines(result.id, regex="sum")) == (
        ["master", "worker"],
        ["sum 3"] * 2,
    )
    assert "spec.pytorchReplicaSpecs.Master.template.spec.priorityClassName" in result.warnings[0]


@pytest.mark.slow
@pytest.mark.on("docker", "kubernetes")
def test_a_tfjob_with_a_parameter_server_trains(site):
    given = frameworks.fields(site)
    pod = {"volumes": [{"name": "frameworks", "hostPath": {"path": str(frameworks.PACKAGES)}}]}
    own = {"image": given["image"], "volumeMounts": [{"name": "frameworks", "mountPath": "/frameworks"}]}
    own["env"] = [{"name": name, "value": value} for name, value in given["env"].items()]
    own["command"] = ["python3", "-c", frameworks.example("Parameter servers")["python"]]
    specs = {name: replicas(1, pod, **own) for name in ("PS", "Worker", "Chief")}
    result = site.client().run(manifest("TFJob", tfReplicaSpecs=specs))
    assert result.metrics and [each.role for each in result.attempts[0].nodes] == ["chief", "worker", "ps"]


@pytest.mark.on("process")
def test_a_trainjob_runs_on_the_runtime_in_its_own_file_and_takes_overrides(site, cli):
    container = {"name": "node", "image": "any", "env": [{"name": "FROM", "value": "runtime"}]}
    job = {"name": "node", "template": {"spec": {"template": {"spec": {"containers": [container]}}}}}
    runtime = manifest("TrainingRuntime", template={"spec": {"replicatedJobs": [job]}})
    trainer = {"numNodes": 2, "command": ["sh", "-c"], "args": ["echo $FROM $(PET_NODE_RANK)"]}
    text = yaml.safe_dump_all([runtime, manifest("TrainJob", runtimeRef={"name": "theirs"}, trainer=trainer)])
    assert sorted(site.lines(Client().run(text).id)) == ["runtime 0", "runtime 1"]
    Path("job.yaml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert len(json.loads(cli("run", "job.yaml", "--set", "nodes=3", "--dry-run", "--json")[1])["requests"]) == 3
    assert as_job(text).fingerprint() != as_job(text.replace("value: runtime", "value: other")).fingerprint()


def test_an_mpijobs_workers_run_its_launchers_command():
    launcher = replicas(1, image="mpi", command=["mpirun", "-n", "4", "/pi"])
    worker = replicas(2, image="mpi", command=["/usr/sbin/sshd"], resources={"limits": {"cpu": "500m"}})
    job = as_job(manifest("MPIJob", slotsPerWorker=2, mpiReplicaSpecs={"Launcher": launcher, "Worker": worker}))
    assert (job.runtime, job.nodes, job.processes_per_node, job.resources.cpus, job.command[-1]) == (
        "mpi",
        2,
        2,
        0.5,
        "/pi",
    )


@pytest.mark.parametrize(
    ("worker", "cause"),
    [
        (replicas(1, args=["x"]), r"containers\.0\.command: missing"),
        (
            replicas(1, command=["x"], env=[{"name": "KEY", "valueFrom": {"secretKeyRef": {}}}]),
            "KEY comes from the cluster",
        ),
        (replicas(1, command=["x"], volumeMounts=[{"name": "v", "mountPath": "/v"}]), "the volume v is no"),
        (replicas(1, {"initContainers": [{}]}, command=["x"]), "no initContainers"),
        ("text", "expected a mapping"),
    ],
)
def test_what_a_job_could_not_work_without_is_refused_by_name(worker, cause, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(manifest("PyTorchJob", pytorchReplicaSpecs={"Worker": worker})))
    with pytest.raises(InvalidJob, match=rf"job\.json: .*{cause}"):
        Job.from_file(tmp_path / "job.json")


def test_the_modules_that_kubeflows_notebooks_import_are_there():
    from prefect_trainer import kubeflow
    from prefect_trainer.kubeflow.constants import constants
    from prefect_trainer.kubeflow.options.kubernetes import Labels
    from prefect_trainer.kubeflow.types import types

    assert (constants.MODEL_PATH, Labels, types.TrainJob) == (kubeflow.MODEL_PATH, kubeflow.Labels, kubeflow.TrainJob)
