"""Jobs that meet in one output: a second writer is refused, and a reader keeps what it reads."""

import os
import time
from pathlib import Path

import pytest

from prefect_trainer import InvalidJob, node
from support import hosts, slurm
from support.launchers import counter, counting, elsewhere, release
from support.waiting import until


def shared_output(site):
    is_remote = isinstance(site, hosts.HostSite)
    return f"{site.backend.output_root}/one-{os.urandom(4).hex()}" if is_remote else "one"


@pytest.mark.everywhere
@pytest.mark.slow_on("docker", "podman")
def test_a_second_launcher_is_refused_the_output_of_a_running_job(site, tmp_path):
    output = shared_output(site)
    job_id = site.client().submit(counter(site, output=output, nodes=1))
    counting(site)
    for home in (os.environ["PREFECT_TRAINER_HOME"], tmp_path / "colleague"):
        with elsewhere(home), pytest.raises(InvalidJob, match=f"in use by the job {job_id}"):
            site.run(lambda: 1, output=output)
    release(site, job_id)
    assert site.client().wait(job_id).status == "succeeded"
    with elsewhere(tmp_path / "colleague"):
        assert site.run(lambda: 1, output=output).value == 1


@pytest.mark.on("slurm")
def test_a_second_launcher_is_refused_the_output_of_a_queued_job(site, tmp_path):
    output = shared_output(site)
    job_id = site.client(options=["--begin=now+600"]).submit(site.job(lambda: "first", output=output))
    (allocation,) = until(lambda: slurm.queue(job_id))
    with elsewhere(tmp_path / "colleague"), pytest.raises(InvalidJob, match=f"in use by the job {job_id}"):
        site.run(lambda: "second", output=output)
    slurm.on_login("scontrol", "update", f"jobid={allocation}", "starttime=now")
    assert site.client().wait(job_id).value == "first"


def save_on_demand():
    """A checkpoint for each file `save-N` that appears."""
    step = 1
    while not node.should_stop():
        if Path(os.environ.get("ASKS", "."), f"save-{step}").exists():
            with node.checkpoint(step) as folder:
                (folder / "state").write_text(f"step {step}")
            step += 1
        time.sleep(0.05)


def read_on_demand():
    print("ready")
    while not os.path.exists("go"):
        time.sleep(0.05)
    return Path("start/state").read_text()


@pytest.mark.on("process", "docker", "kubernetes", "ssh", "slurm")
@pytest.mark.slow_on("docker")
def test_a_checkpoint_is_kept_for_as_long_as_another_job_reads_it(site):
    writer, _ = site.start(save_on_demand, keep_checkpoints=1)
    until(lambda: site.running(writer))

    def save(step):
        site.touch(writer, f"save-{step}")
        hosts.checkpointed(site, writer, step)

    def steps():
        folders = site.output(site.client().get(writer)).glob("checkpoints/step-*")
        return sorted(int(folder.name.split("-")[1]) for folder in folders)

    save(1)
    reader, read = site.start(read_on_demand, inputs={"start": site.client().get(writer).checkpoint})
    site.wait_for_line(reader, "ready")
    save(2)
    save(3)
    until(lambda: steps() == [1, 3])
    site.touch(reader, "go")
    assert read.result().value == "step 1"
    save(4)
    until(lambda: steps() == [4])
    site.client().stop(writer)


@pytest.mark.on("process")
@pytest.mark.slow
def test_so_is_one_in_a_store(site, bucket):
    fields = {"keep_checkpoints": 1, "output": f"{bucket.root}/run", "env": {"ASKS": os.getcwd()}}
    writer, _ = site.start(save_on_demand, **fields)

    def save(step):
        Path(f"save-{step}").touch()
        hosts.checkpointed(site, writer, step)

    save(1)
    reader, read = site.start(read_on_demand, inputs={"start": site.client().get(writer).checkpoint})
    site.wait_for_line(reader, "ready")
    save(2)
    save(3)
    until(lambda: bucket.checkpoints(fields["output"]) == [1, 3])
    site.touch(reader, "go")
    read.result()
    save(4)
    until(lambda: bucket.checkpoints(fields["output"]) == [4])
    site.client().stop(writer)
