"""A host's caches: files by their content, the inputs and bundles that are made of them, and packages."""

from __future__ import annotations

import functools
import io
import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

from prefect_trainer._remote.common import cache, files, workdir
from prefect_trainer._remote.common.programs import run_program
from prefect_trainer._remote.host import boot
from prefect_trainer._remote.host.wire import Stream
from prefect_trainer._remote.protocol.errors import SetupError
from prefect_trainer._remote.setup import packages

Tree = dict[str, str]  # a file's name to its key, which is its digest, and `x` if it is executable; "" for a folder


class Caches:
    def __init__(self, root: Path, library: Path, sources: dict[str, bytes]) -> None:
        self._root, self._library, self._files = root, library, root / "files"
        self._sources = sources
        self._installs: set[threading.Thread] = set()
        self._is_ending = False

    def lacks(self, keys: list[str]) -> list[str]:
        """Return the keys whose files are missing from the cache, or have changed.

        A job can change one by writing to an input's file, which is a hard link to it.
        """
        return [key for key in keys if not (_renew(self._files / key) and _matches(self._files / key, key))]

    def find_input(self, entry: str) -> str | None:
        return str(folder) if (folder := cache.find(Path(entry))) else None

    def make_input(self, entry: str, tree: Tree) -> str:
        digests = {name: key.removesuffix("x") for name, key in tree.items() if key}
        return str(cache.get(Path(entry), lambda folder: self._fill(folder, tree), digests=digests))

    def receive(self, stream: Stream, keys: list[str]) -> None:
        paths = {key: self._files / key for key in keys}
        files.receive(io.BufferedReader(stream), paths, digests={key: key.removesuffix("x") for key in keys})
        for key, path in paths.items():
            path.chmod(0o555 if key.endswith("x") else 0o444)

    def write(self, key: str, path: Path) -> None:
        """Copy a cached file to a path where it may be changed."""
        shutil.copyfile(self._files / key, path)
        if key.endswith("x"):
            path.chmod(path.stat().st_mode | 0o111)

    def make_folder(self, folder: str, tree: Tree) -> None:
        """Make a folder of cached files, which are read-only. It gets its name only when it is complete."""
        partial = Path(f"{folder}-partial-{os.urandom(4).hex()}")
        partial.mkdir(parents=True)
        try:
            self._fill(partial, tree)
            with suppress(OSError):  # another job was quicker
                partial.rename(folder)
        finally:
            files.remove_tree(partial)

    def make_bundle(self, folder: str, tree: Tree) -> None:
        """Make or repair a bundle's folder, with a link to the library, whose bytecode all jobs then share."""
        boot.restore(str(self._library), self._sources)  # a purge may have been at either since we logged in
        if not os.path.isdir(folder):
            self.make_folder(folder, tree)
        for name, key in tree.items():
            if key and not _matches(Path(folder, name), key):
                files.write_atomically(Path(folder, name), functools.partial(self.write, key))
        if os.path.lexists(f"{folder}/prefect_trainer"):
            return
        (link := Path(folder, "prefect_trainer")).symlink_to(self._library / "prefect_trainer")
        if not os.path.exists(link):  # sshfs follows no link that leads out of its own folder
            link.unlink()
            shutil.copytree(self._library / "prefect_trainer", link)

    def install(
        self, stream: Stream, folder: str, requirements: list[str], local: str, env: dict[str, str], python: list[str]
    ) -> None:
        """Make an environment over that of the command `python`, unless it is there. pip's lines go to the stream."""
        self._installs.add(threading.current_thread())
        progress = _Progress(self, stream)
        packages.environment(Path(folder), python, requirements, Path(local), {**os.environ, **env}, progress)

    def make_image(self, stream: Stream, path: str, argv: list[str]) -> None:
        """Convert an image by running `argv`, unless the result exists. `argv` has `{}` for the file that it writes."""
        progress = _Progress(self, stream)

        def build(partial: Path) -> None:
            words = [str(partial) if word == "{}" else word for word in argv]
            exit_code, lines = run_program(words, dict(os.environ), progress, progress.note)
            if exit_code:
                raise SetupError("\n".join([f"image: {argv[0]} could not convert it:", *lines[-10:]]))

        with cache.turn(Path(path), progress.check):
            if not _renew(Path(path)):
                progress.note("Converting the image, once for this name")
                self._installs.add(threading.current_thread())
                files.write_atomically(Path(path), build)

    def _fill(self, folder: Path, tree: Tree) -> None:
        for name, key in tree.items():
            ((folder / name).parent if key else folder / name).mkdir(parents=True, exist_ok=True)
            if key and folder.is_relative_to(self._root):
                with suppress(OSError):
                    os.link(self._files / key, folder / name)
            if key and not (folder / name).exists():
                shutil.copy(self._files / key, folder / name)

    def stop_installing(self) -> None:
        self._is_ending = True
        for thread in list(self._installs):
            thread.join(2)

    def prune(self, unused_for: float, dry_run: bool) -> int:
        """Remove the entries that were not used for `unused_for` seconds, and return the bytes that this frees.

        Each use renews an entry's time, and nothing newer than the oldest job here is removed.
        """
        jobs = [path.stat().st_mtime - 600 for path in self._root.glob("jobs/*/created")]
        since, freed = min([time.time() - unused_for, *jobs]), 0
        for kind in ("inputs", "environments", "images", "libraries", "files"):
            for path in sorted(self._root.glob(f"{kind}/*")):
                if (
                    path.suffix == ".lock"
                    or path == self._library
                    or not path.exists()
                    or path.stat().st_mtime >= since
                ):
                    continue
                if path.is_file() or (
                    kind != "inputs" and not path.is_symlink()
                ):  # an input's files are links to these
                    freed += sum(each.st_size for each in files.walk(path.parent, path.name)[0].values())
                if not dry_run and path.is_dir() and not path.is_symlink():
                    files.remove_tree(path.rename(f"{path}-removed"))
                elif not dry_run:
                    path.unlink()
        return freed


class _Progress:
    def __init__(self, caches: Caches, stream: Stream) -> None:
        self._caches, self._stream, self._last = caches, stream, ""

    def note(self, text: str) -> None:
        with suppress(BrokenPipeError):
            if text != self._last:
                self._last = text
                self._stream.write(text.encode(errors="replace"))

    warn = note

    def check(self) -> None:
        if self._stream.has_ended.is_set() or self._caches._is_ending:
            raise SetupError("packages: the install was cut short", transient=True)


def _renew(path: Path) -> bool:
    """Mark a cache entry as used. Return whether it exists."""
    with suppress(OSError):
        os.utime(path)
    return path.exists()


def _matches(path: Path, key: str) -> bool:
    return workdir.digest_of(path) == key.removesuffix("x")
