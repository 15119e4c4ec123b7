"""The first step: check a job, snapshot its code and write its record. Nothing starts here."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect_trainer import engines
from prefect_trainer.catalog.lookup import find_runtime
from prefect_trainer.engines.base import Engine
from prefect_trainer.lifecycle import identity, outputs
from prefect_trainer.lifecycle import record as records
from prefect_trainer.lifecycle.finish import clean_up, finish_abandoned
from prefect_trainer.lifecycle.record import Origin, Record
from prefect_trainer.lifecycle.session import Context, Session, new_launch, session
from prefect_trainer.local import owners
from prefect_trainer.local.home import locked
from prefect_trainer.planning.planner import Blueprint, job_name, make_blueprint, with_defaults
from prefect_trainer.planning.staging import stage
from prefect_trainer.spec.backends import BackendSettings, ContainerSettings, ProcessSettings
from prefect_trainer.spec.errors import InvalidJob, located
from prefect_trainer.spec.job import Job
from prefect_trainer.spec.result import JobHandle
from prefect_trainer.spec.runtime import CatalogSettings


def prepare(
    job: Job, catalog: CatalogSettings, context: Context, origin: Origin | None = None, detached: bool = False
) -> JobHandle:
    backend = context.backend or default_backend(job)
    finish_abandoned(context)
    with _naming_the_file(job), identity.job_id(job, backend.kind, origin) as job_id:
        earlier = records.find(job_id)
        if earlier is None:
            engine = engines.connect(backend)
            blueprint = _blueprint(job, job_id, catalog, engine, context)
            return _begin(blueprint, engine, context, origin, detached)
    with _naming_the_file(job), locked(earlier.watcher_lock):
        return _take_up(job, job_id, catalog, engines.connect(backend), context, origin)


def dry_run(job: Job, catalog: CatalogSettings, context: Context) -> dict[str, Any]:
    """What would be sent to the engine, with secret and copied values masked."""
    with _naming_the_file(job):
        engine = engines.connect(context.backend or default_backend(job))
        blueprint = _blueprint(job, identity.fresh_id(job), catalog, engine, context)
        outputs.check_output(blueprint.plan)
        record = _new_record(blueprint, engine)
        launch = new_launch(record, dict.fromkeys(record.plan.job.secrets, "***"))
        launch.copied_env = dict.fromkeys(launch.copied_env, "***")
        plan = record.plan
        return {
            "engine": engine.name,
            "output": plan.output,
            "runs": {group.role: [*plan.job.wrapper, *group.argv] for group in plan.groups},
            "code": plan.code.model_dump() | {"files": sorted(blueprint.code)},
            "packages": plan.requirements,
            "requests": engine.render(launch),
        }


def default_backend(job: Job) -> BackendSettings:
    return ContainerSettings() if job.mounts or job._names_an_image() else ProcessSettings()


@contextmanager
def _naming_the_file(job: Job) -> Iterator[None]:
    try:
        yield
    except InvalidJob as error:
        raise located(error, job._file) from None


def _blueprint(job: Job, job_id: str, catalog: CatalogSettings, engine: Engine, context: Context) -> Blueprint:
    runtime = find_runtime(job.runtime, catalog)
    job = with_defaults(job, runtime)
    output, local = engine.place_output(job.output, f"{identity.slug(job_name(job))}/{job_id}")
    blueprint = make_blueprint(job, runtime, job_id, output, local)
    context.secrets(job.secrets)
    unset = [name for name in job.copy_env if not set(name) & set("*?[") and name not in os.environ]
    warnings = [*blueprint.warnings, *engine.check(blueprint.plan)]
    for warning in warnings + [f"copy_env: {name} is not set here." for name in unset]:
        context.observer.note(logging.WARNING, warning)
    return blueprint


def _new_record(blueprint: Blueprint, engine: Engine) -> Record:
    return Record(plan=blueprint.plan, backend_kind=engine.settings.kind, backend=engine.settings.public())


def _begin(blueprint: Blueprint, engine: Engine, context: Context, origin: Origin | None, detached: bool) -> JobHandle:
    plan = blueprint.plan
    # An earlier run of this flow, on another machine, may have started the job.
    stored = origin and engine.stored_record(plan.id)
    known = records.parse(stored) if stored else records.read(plan.folder)
    record = known or _new_record(blueprint, engine)
    record.plan, record.backend = plan, engine.settings.public()
    record.origin, record.detached, record.owner = origin, detached, owners.identify()
    if record.status in ("failed", "cancelled"):
        _refresh(record)
    with outputs.taking_output(plan):
        if not (record.live_attempt and plan.bundle.exists()):
            stage(blueprint)
        record.save()
    record.enter_in_index()
    Session(record, context).announce("prepared", f"Job {plan.id} runs on {engine.name}. Output: {plan.output}")
    return record.handle()


def _take_up(
    job: Job, job_id: str, catalog: CatalogSettings, engine: Engine, context: Context, origin: Origin | None
) -> JobHandle:
    """For a retried run: a live or succeeded job stays as it is, and a failed one goes on with today's code."""
    record = records.load(job_id)
    if not record.cleaned and (record.stop_file.exists() or record.status in ("failed", "cancelled")):
        clean_up(job_id, context)
    with session(job_id, context) as held:
        record = held.record
        if record.status in ("failed", "cancelled"):
            return _begin(_blueprint(job, job_id, catalog, engine, context), engine, context, origin, False)
        if not record.ended:
            with outputs.taking_output(record.plan):
                record.origin, record.owner = origin, owners.identify()
                record.save()
        return record.handle()


def _refresh(record: Record) -> None:
    record.status, record.cleaned, record.spent, record.retry_at = "queued", False, {}, None
    record.watch.deadline = None
    record.stop_file.unlink(missing_ok=True)
