"""The first program on a host: `python -c SOURCE DIGEST [SHARED]`. It gets our library, and runs the helper.

It imports nothing of ours, and can say that a Python is too old.
"""

import os
import shutil
import sys

GREETING = b"\n@prefect-trainer-host "  # login scripts may print before it


def main(digest: str, shared: "str | None" = None) -> None:
    if sys.version_info[:2] < (3, 9) or sys.platform != "linux":
        sys.exit("it needs Linux and Python 3.9 or newer")
    home = os.path.expanduser(os.environ.get("PREFECT_TRAINER_HOME") or "~/.prefect-trainer")
    root = os.path.join(os.path.abspath(home), "host-" + os.uname().nodename)  # hosts may share their homes
    if shared is not None:
        root = os.path.abspath(f"{shared}/.prefect-trainer-{os.getuid()}" if shared else f"{home}/cluster")
    library = os.path.join(root, "libraries", digest)
    try:
        os.makedirs(root, 0o700, exist_ok=True)
    except OSError as error:
        sys.exit(f"{error.filename} cannot be made: {error.strerror}")
    if os.stat(root).st_uid != os.getuid():
        sys.exit(f"{root} is another user's")
    is_there = os.path.isdir(library)
    os.write(1, GREETING + (b"has\n" if is_there else b"lacks\n"))
    if not is_there:
        import io
        import zipfile

        partial = library + "-" + str(os.getpid())
        zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))).extractall(partial)
        try:
            os.rename(partial, library)
        except OSError:  # another connection was quicker
            shutil.rmtree(partial)
    os.utime(library)
    sys.path.insert(0, library)
    sys.dont_write_bytecode = False

    from prefect_trainer.node.host import server

    server.serve(root, library)


if __name__ == "__main__":
    main(*sys.argv[1:])
