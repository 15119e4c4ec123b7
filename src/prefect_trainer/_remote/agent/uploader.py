"""A node's uploads. They have a thread, and are done in the order in which the head asks for them."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from prefect_trainer._remote.agent import messages as gang
from prefect_trainer._remote.agent.loop import Loop
from prefect_trainer._remote.common import checkpoints, files, machine
from prefect_trainer._remote.protocol.errors import SetupError
from prefect_trainer._remote.store import addresses
from prefect_trainer._remote.store.own_folder import OwnFolder

SETTLE = 1  # how long another node's part of a script's checkpoint must stay as it is


class Uploader:
    """Uploads a node's checkpoints and other files. `send` goes to the head; `warn` may be called from any thread."""

    def __init__(
        self, loop: Loop, own: OwnFolder, node: int, send: Callable[[gang.Message], None], warn: Callable[[str], None]
    ) -> None:
        self.own, self.warn, own.store.warn = own, warn, warn
        self.is_dismissed = False  # the head needs nothing more of this node
        self._has_all_checkpoints = False  # whether the store has them, by the head's last message
        self.error: str | None = None  # of the last upload of its other files, once that has ended
        self._loop, self._node, self._send, self._output = loop, node, send, Path(own.spec.output)
        self._worker, self._copier = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._copies: dict[str, Future[None]] = {}

    def hear(self, message: gang.Message | None) -> None:
        if isinstance(message, gang.Upload):
            uploaded: list[str] = []
            self.run(
                partial(self._upload, message.name, uploaded),
                lambda error: self._send(gang.Uploaded(message.name, uploaded, error)),
            )
        elif isinstance(message, gang.Gather):
            self._copies[message.name] = self._copier.submit(self._copy, message.name, message.path)
        elif isinstance(message, gang.Discard):
            for name in message.names:
                self._copies.pop(name, None)
                self._copier.submit(files.discard, checkpoints.path_of(self._output, name))
        elif isinstance(message, gang.Drained):
            self.is_dismissed, self._has_all_checkpoints = True, message.is_complete

    @property
    def has_sent_all(self) -> bool:
        """Whether this node's folder holds nothing that the store lacks."""
        return self.error == "" and self._has_all_checkpoints and not self.own.mirror.has_left_out

    def finish(self, has_succeeded: bool) -> None:
        """Upload the other files, once the ranks are gone."""

        def upload() -> None:
            self.require_lease()
            self.own.mirror.upload(is_last=True, has_succeeded=has_succeeded)
            if self.own.spec.store == addresses.REPLICAS:
                self.own.store.write(f"{addresses.FINISHED}/{self.own.spec.attempt}-{self._node}", b"")

        def tell(error: str) -> None:
            self.error = error
            self._send(gang.Finished())

        self.run(upload, tell)

    def run(self, work: Callable[[], object], then: Callable[[str], None]) -> None:
        """Run `work` on the upload thread, and afterwards call `then` on the loop, with the error if there was one."""

        def done(future: Future[object]) -> None:
            error = future.exception()
            self._loop.soon(partial(then, (str(error) or repr(error)) if error else ""))

        self._worker.submit(work).add_done_callback(done)

    def require_lease(self) -> None:
        if self.own.lease:
            self.own.lease.check()

    def _upload(self, name: str, uploaded: list[str]) -> None:
        if copy := self._copies.get(name):
            copy.result()
        self.require_lease()
        folder = checkpoints.relative_path(name)
        found, others = files.walk(self._output, folder)
        if others:
            raise SetupError(f"{others[0]} is a link out of the output, or no plain file")
        self.own.store.put({file: self._output / file for file in found})
        uploaded += (file.removeprefix(f"{folder}/") for file in found)
        try:
            self.own.mirror.upload(is_last=False)
        except OSError as error:
            self.warn(f"The job's other files could not be uploaded, and are tried again: {error}")

    def _copy(self, name: str, path: str) -> None:
        """Copy the script's own checkpoint into our folder for it.

        This is not queued behind uploads, since the script may overwrite or remove the checkpoint before its turn.
        """
        source, target = self._output / path, checkpoints.path_of(self._output, name)
        before = self._state(path)
        while self._node and not self._has_settled(path, before):
            before = self._state(path)
        with suppress(FileNotFoundError):
            for file in before:
                inside = os.path.relpath(file, path) if file != path else source.name
                files.write_atomically(target / inside, partial(shutil.copyfile, self._output / file))
        if self._state(path) != before or not (before or self._node):
            raise SetupError("the script changed it while it was copied")

    def _has_settled(self, path: str, before: dict[str, tuple[int, int]]) -> bool:
        time.sleep(SETTLE)
        return self._state(path) == before and not (before and machine.is_being_written(self._output / path))

    def _state(self, path: str) -> dict[str, tuple[int, int]]:
        return {name: (facts.st_size, facts.st_mtime_ns) for name, facts in files.walk(self._output, path)[0].items()}
