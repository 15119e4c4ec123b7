"""Choosing the files of the code to ship."""

from __future__ import annotations

import hashlib
import io
import os
import subprocess
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pathspec import GitIgnoreSpec

from prefect_trainer.planning.plan import OUR_FOLDER, CodeFacts
from prefect_trainer.spec.errors import InvalidJob

MAX_BYTES = 100 << 20
MAX_FILES = 20_000
_NEVER = {".git", "__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
# What marks a virtual environment, a conda environment and an output folder.
_NOT_CODE = ("pyvenv.cfg", "conda-meta", f"{OUR_FOLDER}/holder")

_Rules = list[tuple[Path, GitIgnoreSpec]]


@dataclass(frozen=True)
class File:
    content: bytes
    executable: bool = False

    @classmethod
    def read(cls, path: Path) -> File:
        try:
            return cls(path.read_bytes(), bool(path.stat().st_mode & 0o100))
        except OSError as error:
            raise InvalidJob(f"code: {path}: {error.strerror}. List it in .prefectignore.") from None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def working_tree(root: Path, outputs: set[Path], within: str = "") -> dict[str, File]:
    """The files under `root`, or only those `within` one of its folders, by their path from `root`."""
    sizes: dict[str, int] = {}
    for path, size in _walk(root / within, _rules_above(root), outputs, set()):
        sizes[path.relative_to(root).as_posix()] = size
        if len(sizes) > MAX_FILES:
            break
    _check_size(root, sizes)
    return {name: File.read(root / name) for name in sizes}


def commit_tree(root: Path, commit: str) -> dict[str, File]:
    listing = (line.split(b"\t", 1) for line in _git(root, "ls-tree", "-r", "-l", "-z", commit).split(b"\0") if line)
    _check_size(root, {os.fsdecode(name): int(facts.split()[3].strip(b"-") or 0) for facts, name in listing})
    files = {}
    with tarfile.open(fileobj=io.BytesIO(_git(root, "archive", commit))) as archive:
        for member in archive:
            try:
                content = archive.extractfile(member)
            except KeyError:
                raise InvalidJob(f"git_ref: {member.name} links to a file outside the code") from None
            if content and not any(map(_is_never_shipped, PurePosixPath(member.name).parts)):
                files[member.name] = File(content.read(), bool(member.mode & 0o100))
    if ignore := files.get(".prefectignore"):
        rules = _spec(ignore.content)
        return {name: file for name, file in files.items() if not rules.match_file(name)}
    return files


def git_facts(root: Path, ref: str | None) -> CodeFacts:
    facts = CodeFacts(folder=str(root))
    if ref:
        facts.commit = _git(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").decode().strip()
    elif _repository(root):
        try:
            lines = _git(root, "status", "--porcelain=v2", "--branch", ".").decode(errors="replace").splitlines()
        except InvalidJob:  # the commit is only for the record
            return facts
        facts.commit = None if "(initial)" in lines[0] else lines[0].split()[-1]
        facts.uncommitted = any(not line.startswith("#") for line in lines)
    return facts


def digest(files: dict[str, File]) -> str:
    return hashlib.sha256(repr(sorted((name, file.digest) for name, file in files.items())).encode()).hexdigest()


def _git(folder: Path, *arguments: str) -> bytes:
    try:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, check=True).stdout
    except FileNotFoundError:
        raise InvalidJob("git_ref: git is not installed") from None
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode(errors="replace").strip()
        raise InvalidJob(f"git_ref: `git {' '.join(arguments)}` failed in {folder}: {cause}") from None


def _repository(folder: Path) -> Path | None:
    return next((path for path in (folder, *folder.parents) if os.path.exists(path / ".git")), None)


def _spec(content: bytes) -> GitIgnoreSpec:
    return GitIgnoreSpec.from_lines(content.decode("utf-8-sig", "replace").splitlines())


def _rules_in(folder: Path) -> _Rules:
    paths = (folder / ".gitignore", folder / ".prefectignore")
    return [(folder, _spec(path.read_bytes())) for path in paths if os.path.isfile(path)]


def _rules_above(root: Path) -> _Rules:
    """The repository's rules, unless they ignore the very folder that was asked for."""
    repository = _repository(root)
    above = [path for path in reversed(root.parents) if repository and path.is_relative_to(repository)]
    rules = [rule for folder in above for rule in _rules_in(folder)]
    return [] if _ignored(root, True, rules) else rules


def _ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    verdicts = (spec.check_file(f"{path.relative_to(base)}{'/' * is_folder}").include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _is_never_shipped(name: str) -> bool:
    return name in _NEVER or name.startswith(".env")


def _walk(folder: Path, rules: _Rules, outputs: set[Path], above: set[Path]) -> Iterator[tuple[Path, int]]:
    """Links are followed, since their targets will not be on the node."""
    real = folder.resolve()
    if real in above:
        return
    rules = rules + _rules_in(folder)
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise InvalidJob(f"code: {folder}: {error.strerror}. List it in .prefectignore.") from None
    for entry in entries:
        path = Path(entry.path)
        if _is_never_shipped(entry.name) or _ignored(path, os.path.isdir(entry), rules):
            continue
        if os.path.isfile(entry):
            yield path, entry.stat().st_size
        elif os.path.isdir(entry) and path not in outputs and not any(os.path.exists(path / m) for m in _NOT_CODE):
            yield from _walk(path, rules, outputs, above | {real})


def _check_size(root: Path, sizes: dict[str, int]) -> None:
    if len(sizes) > MAX_FILES or sum(sizes.values()) > MAX_BYTES:
        biggest = ", ".join(
            f"{name} ({sizes[name] / 2**20:.1f} MiB)" for name in sorted(sizes, key=lambda n: -sizes[n])[:5]
        )
        raise InvalidJob(
            f"code: {root} is over the limit of {MAX_BYTES >> 20} MiB or {MAX_FILES:,} files. The biggest: {biggest}. "
            "List data in .prefectignore, and give it to the job through `inputs` or `mounts`."
        )
