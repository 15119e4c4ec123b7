"""The index of a root flow run's jobs, kept in Prefect as that run's inputs: two cannot create the same one."""

from __future__ import annotations

from functools import partial
from uuid import UUID

import httpx
from prefect.client.orchestration import get_client

from prefect_trainer.lifecycle.run.identity import JobEntry
from prefect_trainer.local.debug import ignoring
from prefect_trainer.reporting.outages import retrying_outages
from prefect_trainer.reporting.stop_requests import PAGE

_PREFIX = "prefect-trainer-job-"


class RunJobs:
    def __init__(self, root: str) -> None:
        self._root = UUID(root)

    def entries(self, identity: str = "") -> list[JobEntry]:
        client, found = get_client(sync_client=True), dict[str, str]()
        while True:
            read = partial(client.filter_flow_run_input, self._root, _PREFIX + identity, PAGE, set(found))
            page = retrying_outages(read)
            found |= {each.key: each.value for each in page}
            if len(page) < PAGE:
                return [JobEntry.model_validate_json(found[key]) for key in sorted(found)]

    def add(self, entry: JobEntry) -> bool:
        client = get_client(sync_client=True)
        try:
            retrying_outages(lambda: client.create_flow_run_input(self._root, _key(entry), entry.model_dump_json()))
        except httpx.HTTPStatusError as error:
            if error.response.status_code not in (httpx.codes.CONFLICT, httpx.codes.NOT_FOUND):
                raise
            return False
        return True

    def remove(self, entry: JobEntry) -> None:
        with ignoring(httpx.HTTPError):  # the error that has led here matters more
            get_client(sync_client=True).delete_flow_run_input(self._root, _key(entry))


def _key(entry: JobEntry) -> str:
    return f"{_PREFIX}{entry.identity}-{entry.place}-{entry.turn}"
