"""What the steps do for a job whose output is in object storage."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prefect_trainer._remote.common import files
from prefect_trainer._remote.store import shipped_client, written
from prefect_trainer.lifecycle.outputs import login
from prefect_trainer.lifecycle.session import Session
from prefect_trainer.local.debug import ignoring
from prefect_trainer.outputs import store_output
from prefect_trainer.outputs.store_output import StoreOutput
from prefect_trainer.spec.errors import EngineError, EngineUnavailable, InvalidJob, TrainerError
from prefect_trainer.state.records import Record


def record_copy(session: Session) -> Record | None:
    with _refusing():
        return _open(session).record_copy(session.record.id) if session.record.place.store else None


@contextmanager
def holding(session: Session, is_live: Callable[[Record], bool]) -> Iterator[None]:
    """Take the prefix. The job holds it once the block has ended well."""
    record = session.record
    if not record.place.store or record.ended:
        yield
        return
    with _refusing():
        (output := _open(session)).hold(record, is_live)
    try:
        yield
    except BaseException:
        if not record.live_attempt:
            with ignoring(OSError):
                output.release(record.id)
        raise


def merge(session: Session) -> None:
    """A job's success counts only with its files in place. Any other end is not held up."""
    record = session.record
    if record.place.sharing.is_merged:
        return
    try:
        warnings = _open(session).merge(record)
    except OSError as error:
        message = f"The files of job {record.id} are not all in their places: {error}"
        if record.status == "succeeded":
            message += f"\nNothing is lost. `prefect-trainer status --wait {record.id}` finishes it."
            raise (EngineUnavailable if store_output.is_transient(error) else EngineError)(message) from None
        warnings = [f"{message}. Those of the nodes from 1 up are under {written.WAITING}/."]
    record.place.sharing.is_merged = True
    for warning in warnings:
        session.warn_once(warning)


def close(session: Session) -> None:
    """Once the job holds nothing on its engine, and before its record says so."""
    record = session.record
    if not record.place.store:
        return
    files.discard(record.folder / "node" / shipped_client.NAME)
    try:
        session.log_writer.finish(0)
        _open(session).close(record.model_copy(update={"cleaned": True}))
    except (OSError, TrainerError) as error:
        session.warn_once(f"The job's logs and record are only in {record.folder}: {error}")


def _open(session: Session) -> StoreOutput:
    return StoreOutput(session.record.place.output, login(session.record, session.context), session.warn_once)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if store_output.is_transient(error):
            raise EngineUnavailable(f"output: {error}. This machine must reach the store too.") from None
        raise InvalidJob(f"output: {error}") from None
