"""Kubeflow's `TrainerClient`, over our `Client`."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from prefect_trainer import engines
from prefect_trainer.catalog import lookup
from prefect_trainer.client import Client
from prefect_trainer.inspection import inspect_runtime
from prefect_trainer.kubeflow import initializers, views
from prefect_trainer.kubeflow.configs import BackendConfig, KubernetesBackendConfig, backend_of, catalog_of
from prefect_trainer.kubeflow.initializers import Initializer
from prefect_trainer.kubeflow.jobs import FINETUNE, job_fields
from prefect_trainer.kubeflow.options import read_options
from prefect_trainer.kubeflow.results import Event, Runtime, TrainJob
from prefect_trainer.kubeflow.trainers import BuiltinTrainer, TorchTuneConfig, Trainer
from prefect_trainer.local.home import home
from prefect_trainer.local.locks import locked
from prefect_trainer.spec import runtime as ours
from prefect_trainer.spec.errors import EngineError, InvalidJob, JobFailed
from prefect_trainer.state import records
from prefect_trainer.state.records import Record

RUNTIME_LABEL = "trainjob-runtime"  # marks the jobs that were started here
_POLL = 0.1


class TrainerClient:
    """Runs and follows jobs by name. With no config, on the Kubernetes cluster of the current context."""

    def __init__(self, backend_config: BackendConfig | None = None) -> None:
        self._config = backend_config or KubernetesBackendConfig()
        with _engine_faults():
            self._engine = engines.connect(backend_of(self._config))
        self._backend, self._catalog = self._engine.settings, catalog_of(self._config)
        self._client = self._new_client({})
        self._ids: dict[str, str] = {}
        self._seen_runtimes: dict[str, ours.Runtime] = {}
        # Kubeflow's backends differ in what they raise for an unknown name.
        self._not_found = RuntimeError if self._backend.kind == "kubernetes" else ValueError

    def list_runtimes(self) -> list[Runtime]:
        """List the runtimes of the config's sources or cluster, and then the built-in ones."""
        return [views.runtime_view(runtime, self._backend.kind) for runtime in lookup.list_runtimes(self._catalog)]

    def get_runtime(self, name: str) -> Runtime:
        return views.runtime_view(self._runtime(name), self._backend.kind)

    def get_runtime_packages(self, runtime: Runtime) -> list[str] | None:
        """Print the runtime's Python and packages. For local processes, return the packages' names instead."""
        local = self._backend.kind == "process"
        try:
            with _engine_faults():
                found = inspect_runtime(self._client, runtime.name, None if local else runtime.trainer.image)
        except JobFailed as error:
            raise RuntimeError(str(error)) from None
        if local:
            return list(found.packages)
        print(f"Python: {found.python}")
        for name, version in {"Package": "Version", **found.packages}.items():
            print(f"{name:32} {version}")
        return None

    def train(
        self,
        runtime: str | Runtime | None = None,
        initializer: Initializer | None = None,
        trainer: Trainer | None = None,
        options: list[Any] | None = None,
    ) -> str:
        """Start a job under a background process, and return its name."""
        chosen, initializer = read_options(options), initializer or Initializer()
        if "annotations" in chosen and self._backend.kind != "kubernetes":
            raise InvalidJob("Annotations: exist only on Kubernetes. Use Labels.")
        credentials = initializers.credentials_of(initializer)
        fields = self._fields(runtime, initializer, trainer, chosen)
        fields["secrets"] = dict.fromkeys(credentials, "given-to-train")
        name: str = chosen.get("name") or f"t{secrets.token_hex(6)[:11]}"
        client = self._new_client(credentials, annotations=chosen.get("annotations"))
        with _engine_faults(), locked(home() / "trainjobs.lock"):
            if "name" in chosen and self._find(name):
                raise RuntimeError(f"A job named {name} exists. Delete it, or choose another Name.")
            self._ids[name] = client.submit(fields | {"name": name})
        return name

    def list_jobs(self, runtime: Runtime | None = None) -> list[TrainJob]:
        """List the jobs, or only those of `runtime`, oldest first."""
        jobs = [self._view(record) for record in self._records()]
        return [job for job in jobs if runtime is None or job.runtime.name == runtime.name]

    def get_job(self, name: str) -> TrainJob:
        return self._view(self._record(name))

    def get_job_logs(self, name: str, step: str = "node-0", follow: bool | None = False) -> Iterator[str]:
        """Yield a step's logs, in the same chunks as Kubeflow's own backend.

        Outside Kubernetes, `node-0` stands for every node.
        """
        record, kind = self._record(name), self._backend.kind
        everything = (step == "node-0" and kind != "kubernetes") or (step == "train" and kind == "process")
        nodes = [node for node in record.plan.node_names() if everything or node == step]
        if follow and nodes:
            ending = "" if kind == "kubernetes" else "\n"
            lines = self._client.logs(record.id, follow=True, node=None if everything else step)
            yield from (line.text + ending for line in lines)
            return
        for node in nodes:
            texts = (line.text for line in self._client.logs(record.id, node=node))
            yield from ["".join(f"{text}\n" for text in texts)] if kind == "container" else texts

    def get_job_events(self, name: str) -> list[Event]:
        """List the job's events, oldest first. A reason is a word such as Started, Retried or Succeeded."""
        events = self._client.events(self._record(name).id)
        return [Event("TrainJob", name, event.message, event.verb.capitalize(), event.time) for event in events]

    def wait_for_job_status(
        self,
        name: str,
        status: set[str] = {views.COMPLETE},  # noqa: B006 - Kubeflow's signature; never changed
        timeout: int = 600,
        polling_interval: int = 2,
        callbacks: list[Callable[[TrainJob], None]] | None = None,
    ) -> TrainJob:
        """Wait until the job has one of the statuses in `status`, and return it.

        Raises `RuntimeError` if the job fails, unless that is waited for, and `TimeoutError` after `timeout` seconds.
        Callbacks are called every `polling_interval` seconds, and at once when the status changes.
        """
        if not 0 < polling_interval < timeout:
            raise ValueError(f"polling_interval: {polling_interval} must lie between 0 and the timeout, {timeout}")
        if not set(status) <= set(views.STATUSES):
            raise ValueError(f"status: {status!r} is not a set of {', '.join(views.STATUSES)}")
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            record = self._record(name)
            job = self._view(record)
            for callback in callbacks or ():
                callback(job)
            if job.status in status:
                return job
            if job.status == views.FAILED:
                raise RuntimeError(f"TrainJob {name} is Failed\n{JobFailed(record.result())}")
            next_call = min(time.monotonic() + polling_interval, deadline)
            while (left := next_call - time.monotonic()) > 0 and views.status_of(self._record(name)) == job.status:
                time.sleep(min(_POLL, left))
        raise TimeoutError(f"TrainJob {name} was not {' or '.join(sorted(status))} within {timeout} s")

    def delete_job(self, name: str) -> None:
        """Stop the job and forget it. Its output folder stays."""
        with _engine_faults():
            self._client.delete(self._record(name).id)

    def _new_client(self, credentials: dict[str, str], annotations: dict[str, str] | None = None) -> Client:
        backend = self._backend.model_copy(update={"annotations": annotations} if annotations else {})
        client = Client(backend, self._catalog)
        # They reach the job's background process by a pipe, as a Secret block's value does, and are never stored.
        client._context.secrets = lambda names: {name: credentials[name] for name in names if name in credentials}
        return client

    def _fields(
        self, runtime: str | Runtime | None, initializer: Initializer, trainer: Trainer | None, chosen: dict[str, Any]
    ) -> dict[str, Any]:
        if not isinstance(runtime, str | Runtime | None):
            raise InvalidJob(f"runtime: expected a name, or a Runtime of {__package__}")
        default = os.environ.get("DEFAULT_TRAINING_RUNTIME", "torch-distributed")
        default = FINETUNE if isinstance(trainer, BuiltinTrainer) else default
        entry = self._runtime(runtime.name if isinstance(runtime, Runtime) else runtime or default)
        if trainer is None and views.fine_tunes(entry):
            trainer = BuiltinTrainer(TorchTuneConfig())
        fields = job_fields(entry, trainer, chosen, self._image_program)
        listed = views.runtime_view(entry, self._backend.kind).trainer
        wanted = runtime.trainer if isinstance(runtime, Runtime) else listed
        fields.setdefault("nodes", wanted.num_nodes)
        if wanted.image != listed.image:
            fields.setdefault("image", wanted.image)
        inputs = initializers.inputs_of(initializer, whole_repository=not isinstance(trainer, BuiltinTrainer))
        if inputs and "initializer_timeout" in self._config.model_fields_set:
            fields["start_timeout"] = dict(self._config)["initializer_timeout"]
        return fields | {
            "inputs": fields.get("inputs", {}) | inputs,
            "env": initializers.env_of(initializer) | fields.get("env", {}),
            "labels": chosen.get("labels", {}) | {RUNTIME_LABEL: entry.name},
            "timeout": chosen.get("seconds"),
        }

    def _image_program(self, image: str) -> tuple[list[str], list[str]] | None:
        api = getattr(self._engine, "api", None) if self._backend.kind == "container" else None
        with _engine_faults():
            found = api.image(image) if api and image else None
        return (found["Config"].get("Entrypoint") or [], found["Config"].get("Cmd") or []) if found else None

    def _runtime(self, name: str) -> ours.Runtime:
        try:
            self._seen_runtimes[name] = lookup.find_runtime(name, self._catalog)
        except InvalidJob as error:
            raise self._not_found(str(error)) from None
        return self._seen_runtimes[name]

    def _view(self, record: Record) -> TrainJob:
        plan, name = record.plan, record.plan.job.labels[RUNTIME_LABEL]
        try:
            runtime = self._seen_runtimes.get(name) or self._runtime(name)
        except self._not_found:  # it has left the catalog since
            runtime = ours.Runtime(name=name, launcher=plan.launcher, image=plan.groups[0].image)
        return views.job_view(record, views.runtime_view(runtime, self._backend.kind))

    def _records(self) -> list[Record]:
        here = (record for record in records.all_records() if self._engine.runs(record))
        return [record for record in here if RUNTIME_LABEL in record.plan.job.labels]

    def _find(self, name: str) -> Record | None:
        known = records.find(self._ids[name]) if name in self._ids else None
        return known or next((record for record in self._records() if record.plan.name == name), None)

    def _record(self, name: str) -> Record:
        if not (record := self._find(name)):
            raise self._not_found(f"There is no job named {name!r}. See list_jobs().")
        self._ids[name] = record.id
        return self._client._current(record)


@contextmanager
def _engine_faults() -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise RuntimeError(str(error)) from None
