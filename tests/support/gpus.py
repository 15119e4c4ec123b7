"""Four GPUs on every engine. On processes they are a stand-in nvidia-smi; a container engine must bring its own."""

import itertools
import os
import uuid

from prefect_trainer.engines.container import reservations
from prefect_trainer.spec.errors import SetupError
from support.waiting import missing, until


def pretend(folder, monkeypatch, count=4, use="0"):
    """The ids are new each time, so that tests never wait for each other's claims."""
    ids = [f"GPU-{uuid.uuid4()}" for _ in range(count)]
    figures = f'case "$1" in *utilization*) rest=", {use}, 0, 81920, Stand-in";; esac\n'
    folder.mkdir()
    (folder / "nvidia-smi").write_text("#!/bin/sh\n" + figures + "".join(f'echo "{gpu}$rest"\n' for gpu in ids))
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return ids


def of_engine(site):
    try:
        found = reservations.inventory(site.api, site.image("python"), site.backend, {}).gpus
    except SetupError:
        found = []
    if len(found) != 4:
        missing(f"needs a {site.name} with four GPUs")
    return found


def wait_in_queue(site, job_id):
    """What the job says that it waits for."""
    return until(lambda: [event.message for event in site.client().events(job_id) if event.verb == "queued"])[0]


def overlaps(results):
    """The GPUs that two nodes had at one time, by what `seen` gave on each."""
    uses = sorted((gpu, use["began"], use["ended"]) for r in results for use in r["values"] for gpu in use["gpus"])
    return [(one, other) for one, other in itertools.pairwise(uses) if one[0] == other[0] and other[1] < one[2]]
