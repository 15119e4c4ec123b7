"""Set up in every Python process of a node, through `sitecustomize`, so that scripts run unchanged."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType

MAIN = "TRAINER_MAIN_PROCESS"
TELL_OF_TORCH = "TRAINER_TELL_OF_TORCH"
DUMP_SIGNAL = signal.SIGURG  # ignored by default, so it harms no process that lacks the hook
_LONGEST_TRACEBACK = 100_000
_OUR_FRAMES = ("<string>", "prefect_trainer/node/call.py")


class _TellOfTorch:
    """An import hook that finds nothing."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch":
            from prefect_trainer.node import channel

            channel.send("torch", python=sys.executable)


def install() -> None:
    from prefect_trainer.node import channel

    folder = os.environ.get(channel.FOLDER)
    if not folder or "RANK" not in os.environ:
        return
    # PYTHONPATH cannot name a folder with a colon, so the agent has linked to it.
    sys.path[:] = [os.path.realpath(path) if path.startswith(f"{folder}/link-") else path for path in sys.path]
    main = os.getpid() if os.environ.pop(MAIN, None) else None
    try:
        dump = os.open(f"{folder}/stacks/{channel.rank()}-{os.getpid()}", os.O_WRONLY | os.O_CREAT, 0o600)
        faulthandler.register(DUMP_SIGNAL, dump)
    except OSError:  # the folder was cleaned away, or this is another user's process
        pass
    if sys.stderr:
        faulthandler.enable()
    if main:
        channel.send("python", pid=main)
    if TELL_OF_TORCH in os.environ:
        sys.meta_path.insert(0, _TellOfTorch())
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "False" and channel.rank():  # rank 0 hosts the store
        from prefect_trainer.node.torch_store import KnockFirst

        sys.meta_path.insert(0, KnockFirst())

    def report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        import traceback

        while trace and trace.tb_next and trace.tb_frame.f_code.co_filename.endswith(_OUR_FRAMES):
            trace = trace.tb_next
        text = "".join(traceback.format_exception(kind, error, trace))
        sys.stderr.write(text)
        sys.stderr.flush()
        name = kind.__name__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__name__}"
        message = f"{name}: {error}".strip().removesuffix(":")
        # Cut at a line's end: half of a secret would not be masked.
        if len(text) > _LONGEST_TRACEBACK:
            text = text[-_LONGEST_TRACEBACK:].partition("\n")[2]
        if len(message) > _LONGEST_TRACEBACK:
            message = message[:_LONGEST_TRACEBACK].rpartition("\n")[0] or name
        channel.send("error", main=os.getpid() == main, message=message, traceback=text)

    sys.excepthook = report


def run_shadowed_sitecustomize(ours: str) -> None:
    """Ours comes first on the path, and must not hide the image's own."""
    from importlib import machinery, util

    own = (os.path.dirname(ours), os.path.realpath(os.path.dirname(ours)))
    others = [path for path in sys.path if path not in own]
    spec = machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(util.module_from_spec(spec))
