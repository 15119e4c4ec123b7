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
DUMP_SIGNAL = signal.SIGURG  # ignored by default, so it harms no process that lacks the hook
_LONGEST_TRACEBACK = 100_000
_OUR_FRAMES = ("<string>", "prefect_trainer/node/call.py")


def install() -> None:
    from prefect_trainer.node import channel

    folder = os.environ.get(channel.FOLDER)
    if not folder or "RANK" not in os.environ or not os.access(folder, os.W_OK):
        return
    main = os.getpid() if os.environ.pop(MAIN, None) else None
    dump = os.open(os.path.join(folder, "stacks", f"{channel.rank()}-{os.getpid()}"), os.O_WRONLY | os.O_CREAT, 0o600)
    faulthandler.register(DUMP_SIGNAL, dump)
    if sys.stderr:
        faulthandler.enable()
    if main:
        channel.send("python", pid=main)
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
        channel.send("error", main=os.getpid() == main, message=message, traceback=text)

    sys.excepthook = report


def run_shadowed_sitecustomize(ours: str) -> None:
    """Ours comes first on the path, and must not hide the image's own."""
    from importlib import machinery, util

    others = [path for path in sys.path if path != os.path.dirname(ours)]
    spec = machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(util.module_from_spec(spec))
