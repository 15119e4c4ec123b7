"""The background process that finishes a cancelled run's job, and then tells Prefect how it has ended."""

import os
import time

from prefect_trainer.lifecycle.run import watcher
from prefect_trainer.local import owners
from prefect_trainer.state import history, records

FLUSH_TIMEOUT = 6  # of the flow's own process, which must not come after ours


def main(what: str, job_id: str) -> None:
    began, told = time.monotonic(), len(history.events(records.load(job_id).files))
    watcher.main(what, job_id)
    record = records.load(job_id)
    if not record.ended or not record.origin:
        return
    while owners.is_alive(record.owner) and time.monotonic() - began < FLUSH_TIMEOUT:
        time.sleep(0.1)

    from prefect_trainer.reporting import artifacts, events, outages

    # Inherited from a deployment's run. With it we would pass for that run's process, which knows its own artifacts.
    os.environ.pop("PREFECT__FLOW_RUN_ID", None)
    announcer = events.Announcer(record.job_handle(), record.origin.lineage[-1][0])
    for event in history.events(record.files)[told:]:
        announcer.announce(event)
    outages.retrying_outages(lambda: artifacts.record(record.result()))
