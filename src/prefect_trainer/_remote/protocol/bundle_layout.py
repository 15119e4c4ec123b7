"""What a node that shares no files with the client must set up. It comes in the job's archive."""

from __future__ import annotations

from prefect_trainer._remote.protocol.data import data

FILE = "order.json"
START = "start.py"  # the bundle's script that starts a node
PACKAGE_FILES = "packages"  # the bundle's folder of the local files that requirements name
CLAIMS = "/trainer/claims"  # the Kubernetes claims that hold inputs are mounted here, by name


@data
class SetupRequest:
    output: str  # as users are told it
    resume: bool
    cache: str  # for pip and inputs, shared with other nodes and jobs
    read_only: dict[str, str]  # where the scratch and cache folders can be seen without the right to write
    code: dict[str, str]  # name to digest
    requirements: list[str]
    inputs: dict[str, str]  # name to URL, to a path in the archive, or to one below `CLAIMS`
    clients: dict[str, list[str]]  # the requirements that bring a module which fetches inputs
