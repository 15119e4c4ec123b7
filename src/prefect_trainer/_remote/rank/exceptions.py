"""Telling the agent of the exception that ends a process, at once, whoever prints it."""

from __future__ import annotations

import os
import sys
import threading

from prefect_trainer._remote.rank import channel, imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any, NoReturn

_LONGEST = 100_000
_OUR_FRAMES = ("<string>", "prefect_trainer/_remote/rank/call.py", "prefect_trainer/_remote/agent/preload/forked.py")


class Reporter:
    def __init__(self, main_pid: int | None) -> None:
        self._main_pid, self._has_told = main_pid, False
        self._leaving: tuple[FrameType, int, int] | None = None  # where `sys.exit` was called from, and the status
        self._handled: tuple[str, str] = ("", "")

    def install(self) -> None:
        sys.excepthook = self._print_and_tell
        leave = sys.exit

        def exit(status: Any = None, /) -> NoReturn:
            self._note_exit(status)
            leave(status)

        sys.exit = exit
        # Python calls this before it waits for other threads. `atexit` comes after that, and so perhaps never.
        if wait_for_threads := getattr(threading, "_shutdown", None):

            def shutdown() -> None:
                self._main_has_ended()
                wait_for_threads()

            threading._shutdown = shutdown  # type: ignore[attr-defined]

    def _print_and_tell(self, _: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        message, text = _describe(error, trace)
        sys.stderr.write(text)
        sys.stderr.flush()
        self._tell(message, text, is_fatal=True)

    def _note_exit(self, status: object) -> None:
        """Record a call of `sys.exit`, and the exception being handled. Hydra, among others, prints that and exits."""
        if threading.current_thread() is not threading.main_thread():
            return
        self._leaving, frame, error = None, sys._getframe(), sys.exc_info()[1]
        if status:
            while frame.f_back and (frame.f_back.f_back or not imports.is_forked):  # then the outermost is ours
                frame = frame.f_back
            self._leaving = frame, frame.f_lasti, status % 256 if isinstance(status, int) else 1
            self._handled = _describe(error, error.__traceback__) if isinstance(error, Exception) else ("", "")

    def _main_has_ended(self) -> None:
        error = getattr(sys, "last_value", None)
        if self._has_told or os.getpid() != self._main_pid:
            return
        if isinstance(error, BaseException) and error.__traceback__ and _ended_the_program(error.__traceback__):
            self._tell(*_describe(error, error.__traceback__), is_fatal=True)  # Typer and rich have their own hooks
        elif self._leaving:
            frame, instruction, status = self._leaving
            others = [each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]
            # If the outermost frame has moved on, the exit may have been caught.
            self._tell(*self._handled, is_fatal=bool(status and others) and frame.f_lasti == instruction, status=status)

    def _tell(self, message: str, text: str, is_fatal: bool, status: int = 1) -> None:
        self._has_told = True
        # Cut at a line's end: half of a secret would not be masked.
        if len(text) > _LONGEST:
            text = text[-_LONGEST:].partition("\n")[2]
        if len(message) > _LONGEST:
            message = message[:_LONGEST].rpartition("\n")[0] or message.partition(":")[0]
        is_main = os.getpid() == self._main_pid
        channel.send("error", main=is_main, fatal=is_fatal, status=status, message=message, traceback=text)


def _ended_the_program(trace: TracebackType) -> bool:
    """Return whether a traceback is that of the exception which ended the program.

    pytest, IPython and debuggers also set `sys.last_value`, for exceptions that they have caught.
    """
    from opcode import opname

    outermost = trace.tb_frame
    code, position = outermost.f_code.co_code, outermost.f_lasti
    is_raised_again = opname[code[position]] in ("RERAISE", "RAISE_VARARGS") and code[position + 1] == 0
    names = outermost.f_globals.get("__name__"), outermost.f_code.co_name
    is_main = outermost.f_back is None and names in (("__main__", "<module>"), ("runpy", "_run_module_as_main"))
    return is_main and (position == trace.tb_lasti or is_raised_again)


def _describe(error: BaseException, trace: TracebackType | None) -> tuple[str, str]:
    import traceback

    while trace and trace.tb_next and trace.tb_frame.f_code.co_filename.endswith(_OUR_FRAMES):
        trace = trace.tb_next
    kind = type(error)
    name = kind.__name__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__name__}"
    return f"{name}: {error}".strip().removesuffix(":"), "".join(traceback.format_exception(kind, error, trace))
