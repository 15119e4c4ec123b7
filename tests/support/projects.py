"""Small projects as users write them, in the test's own folder."""

import json
import subprocess
import sys
from pathlib import Path

from prefect_trainer import JobResult
from support.docs import ROOT
from support.waiting import missing

_START = """
import json as _json, sys as _sys
from prefect_trainer import Client, Job
from prefect_trainer.engines.registry import of_kind
_kind, _settings, fields = _json.loads(_sys.argv[1])
client = Client(of_kind(_kind).settings(**_settings))
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def other_python(version):
    python = ROOT / f".cache/python{version.replace('.', '')}/bin/python"
    if not python.exists():
        missing(f"no Python {version}; run `make tools`")
    return str(python)


def launch(site, program, python=None, torch=False):
    """Run a script that has `client`, `Job` and a job's `fields`, and gives `result`. Its lines keep their numbers."""
    write({"start.py": _START})
    first, *rest = program.split("\n")
    start = "from start import Job, client, fields"
    if rest[:1] == ["from __future__ import annotations"]:
        rest[0] += f"; {start}"
    else:
        first = "; ".join(filter(None, [start, first]))
    write({"launch.py": "\n".join([first, *rest, "print(result.model_dump_json())"])})
    settings = site.backend.public() | ({"python": python} if python else {})
    fields = site.job(command=["true"], torch=torch).model_dump(include={"runtime", "image"})
    argv = [sys.executable, "launch.py", json.dumps([site.backend.kind, settings, fields])]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return JobResult.model_validate_json(done.stdout.splitlines()[-1])
