"""A backend's hosts together, and what is still to be removed from those that were down."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path
from typing import Any, Concatenate

from prefect_trainer._remote.host.facts import Facts
from prefect_trainer.engines.common.hosts.connection import Host, P, Request, T, request_for
from prefect_trainer.engines.common.hosts.login import HostDown, Login
from prefect_trainer.engines.ssh.settings import SSHSettings
from prefect_trainer.local.debug import ignoring
from prefect_trainer.local.home import home, read_notes, write_notes
from prefect_trainer.local.waiting import in_parallel
from prefect_trainer.spec.errors import EngineError, EngineUnavailable

STRAGGLERS = 5  # how long the rest are waited for, once enough hosts have let us in


class Fleet:
    def __init__(self, settings: SSHSettings) -> None:
        self._settings = settings
        self.hosts = [self.host(name) for name in settings.hosts]

    def host(self, name: str) -> Host:
        return Host.of(Login.to(name, self._settings))

    def reach(self, enough: int = 1) -> tuple[list[Host], list[str]]:
        """Log in to all hosts.

        Return those that answer, and why each other does not. Raises `EngineUnavailable` if none does.
        """
        logins = {host.log_in(): host for host in self.hosts}
        pending, deadline = {login for login, host in logins.items() if not host.is_doubted}, None
        while pending and (deadline is None or time.monotonic() < deadline):
            if deadline is None and sum(host.is_connected for host in self.hosts) >= enough:
                deadline = time.monotonic() + STRAGGLERS
            pending = wait(pending, 0.2, FIRST_COMPLETED).not_done
        for login in pending:
            logins[login].is_doubted = True
        faults = in_parallel(self._greet, self.hosts)
        if all(faults):
            raise EngineUnavailable("\n".join(["No host answers.", *(f"  {fault}" for fault in faults)]))
        return [host for host, fault in zip(self.hosts, faults, strict=True) if not fault], [*filter(None, faults)]

    def ask(
        self, hosts: Iterable[Host], method: Callable[Concatenate[Any, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> dict[Host, T]:
        """Call a method on these hosts, and return the answers of those that are not down.

        Raises if no host of the backend answers, for then we may be the ones who are cut off.
        """
        return self._ask(hosts, request_for(method, *args, **kwargs), hurry=False)

    def ask_in_a_hurry(
        self, hosts: Iterable[Host], method: Callable[Concatenate[Any, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> dict[Host, T]:
        return self._ask(hosts, request_for(method, *args, **kwargs), hurry=True)

    def _ask(self, hosts: Iterable[Host], request: Request, hurry: bool) -> dict[Host, Any]:
        faults: list[str] = []

        def ask_one(host: Host) -> list[tuple[Host, Any]]:
            try:
                return [(host, host.send(request, hurry))]
            except HostDown as error:
                faults.append(str(error))
                return []

        answers = dict(pair for pairs in in_parallel(ask_one, hosts) for pair in pairs)
        if faults and not answers and not self.witnesses():
            raise EngineUnavailable(faults[0])
        return answers

    def witnesses(self) -> list[Host]:
        """List the hosts that answer at this moment."""

        def answers(host: Host) -> bool:
            with ignoring(HostDown):
                return not host.call_in_a_hurry(Facts.reach, targets=[], timeout=0)
            return False

        return [host for host, is_up in zip(self.hosts, in_parallel(answers, self.hosts), strict=True) if is_up]

    def remove(
        self, hosts: list[Host], method: Callable[Concatenate[Any, P], None], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Remove something of a job. A host that is down gets the call when it is next reached from this machine."""
        request = request_for(method, *args, **kwargs)
        answered = self._ask(hosts, request, hurry=False)
        call = request.pop("call")
        for host in (host for host in hosts if host not in answered):
            _pending_calls(host).mkdir(exist_ok=True)
            write_notes(_pending_calls(host) / f"{request['job']}.json", {"call": call, "order": request})

    def tidy(self) -> None:
        """Send pending removals to the hosts that are back.

        It waits for no login, so it can be called while a job is watched.
        """
        for host in self.hosts:
            if any(_pending_calls(host).glob("*.json")) and host.log_in().done():
                self._greet(host)

    def _greet(self, host: Host) -> str:
        """Check that a host answers, and send it its pending removals.

        Return why it cannot be used, or "" if it can.
        """
        try:
            host.call(Facts.reach, targets=[], timeout=0)
            for path in sorted(_pending_calls(host).glob("*.json")):
                if notes := read_notes(path):
                    host.send({"call": notes["call"], **notes["order"]})
                path.unlink(missing_ok=True)
        except EngineError as error:
            return str(error)
        return ""


def _pending_calls(host: Host) -> Path:
    return home("hosts", "orders") / hashlib.sha256(host.name.encode()).hexdigest()[:16]
