"""What a job does with its GPUs. The figures come from a stand-in for nvidia-smi."""

import time

import pytest

from prefect_trainer import InvalidJob, train
from prefect_trainer._remote.protocol.frames import GpuSample, Sample
from prefect_trainer.reporting import usage
from support import gpus
from support.runs import Run

pytestmark = pytest.mark.xdist_group("gpus")


def chatter(seconds):
    for _ in range(seconds * 5):
        print("alive")
        time.sleep(0.2)


@pytest.mark.on("docker")
@pytest.mark.slow
def test_a_job_whose_gpus_sit_idle_is_ended_and_its_summary_says_what_it_held(site, prefect_server):
    gpus.of_engine(site)
    job = site.job(chatter, kwargs={"seconds": 600}, resources={"gpus": 2}, nodes=2, idle_timeout=3)
    state = train(job, site.backend, return_state=True)
    (result,) = site.own_jobs()
    assert result.failure.kind == "stalled"
    assert result.failure.message.startswith("its GPUs were idle for 3s: ")
    assert [[gpu.utilization for gpu in each.gpus] for each in site.client().usage(result.id)] == [[0, 0], [0, 0]]
    text = Run.of(state).artifacts()["summary"].data.replace("\\", "")
    assert "GPU-hours (Pretend GPU). They were idle for 100% of the sampled time." in text
    assert "![GPU use, %]" in text


@pytest.mark.parametrize(("use", "is_warned"), [("87", False), ("[N/A]", True)])
@pytest.mark.on("process")
def test_gpus_that_are_busy_or_give_no_figure_end_no_job(site, tmp_path, monkeypatch, use, is_warned):
    gpus.pretend(tmp_path / "bin", monkeypatch, use=use)
    result = site.run(chatter, kwargs={"seconds": 5}, resources={"gpus": 1}, idle_timeout=1)
    assert site.client().usage(result.id)[0].gpus[0].utilization == (None if is_warned else 87)
    assert any("nvidia-smi did not give" in warning for warning in result.warnings) == is_warned


@pytest.mark.on("process")
def test_idle_timeout_is_refused_with_no_gpus(site):
    with pytest.raises(InvalidJob, match="idle_timeout: the job has no GPUs"):
        site.run(command=["true"], idle_timeout=60)


def test_a_missing_figure_is_a_gap_and_not_a_zero():
    uses = (90, None, 0, 50)
    samples = [Sample(10 * n, 10, 1, 1, [GpuSample("a", "G", use)], 1, "node-0") for n, use in enumerate(uses, 1)]
    used = usage.collect(samples, ["node-0"])
    points = used.curves["GPU use, %"]["node-0"].points()
    assert [(point.y, point.attempt) for point in points] == [(90, 1), (0, 2), (50, 2)]
    assert usage.gpu_sentence(5400, used) == "It held 1.5 GPU-hours (G). They were idle for 33% of the sampled time."
