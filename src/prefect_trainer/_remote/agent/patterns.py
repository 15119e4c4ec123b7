"""`metric_patterns`: turns rank 0's lines into reports. A pattern that backtracks is interrupted by a timer."""

from __future__ import annotations

import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from prefect_trainer._remote.protocol.errors import SetupError
from prefect_trainer._remote.protocol.frames import Report

LONGEST_LINE = 10_000
MOST_TIMEOUTS = 300
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+(\.\d+)?")


class _TooSlow(Exception):
    pass


class Patterns:
    def __init__(self, patterns: list[str], warn: Callable[[str], None]) -> None:
        try:
            self._timeouts = {re.compile(pattern): 0 for pattern in patterns}
        except re.error as error:
            raise SetupError(f"metric_patterns: this node's Python cannot read one: {error}") from None
        self._warn, self._is_searching = warn, False
        self._step: object = None  # it holds for the lines that follow
        signal.signal(signal.SIGVTALRM, self._interrupt)

    def report(self, line: str) -> Report | None:
        if len(line) > LONGEST_LINE:
            return None
        line, values = _COLOUR.sub("", line), {}
        for pattern in list(self._timeouts):
            if found := self._search(pattern, line):
                values.update({name: _value(text) for name, text in found.groupdict().items() if text})
        if not values:
            return None
        self._step = values.pop("step", self._step)
        return Report(0, time.time(), self._step, values.pop("total", None), values)

    def _search(self, pattern: re.Pattern[str], line: str) -> re.Match[str] | None:
        """Search a line, under a time limit.

        The timer counts our own CPU time, so a busy machine does not set it off.
        """
        try:
            self._is_searching = True
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1 if self._timeouts[pattern] < 3 else 0.01)
            found = pattern.search(line)
            self._is_searching = False
            return found
        except _TooSlow:
            self._note_timeout(pattern)
            return None
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def _interrupt(self, *_: object) -> None:
        if self._is_searching:
            self._is_searching = False
            raise _TooSlow

    def _note_timeout(self, pattern: re.Pattern[str]) -> None:
        self._timeouts[pattern] += 1
        if self._timeouts[pattern] == 1:
            self._warn(f"metric_patterns: {pattern.pattern} takes too long on some lines, which are skipped.")
        elif self._timeouts[pattern] == MOST_TIMEOUTS:
            self._warn(f"metric_patterns: {pattern.pattern} is no longer used: it took too long {MOST_TIMEOUTS} times.")
            del self._timeouts[pattern]


def _value(text: str) -> object:
    number = text.replace(",", "") if _THOUSANDS.fullmatch(text) else text
    for kind in (int, float):
        with suppress(ValueError):
            return kind(number)
    return text
