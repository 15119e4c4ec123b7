"""Inputs from the Hugging Face Hub."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

_REVISION = r"refs/(?:convert/\w+|pr/\d+)|[^/]+"  # only the Hub's own may have a slash as it is; others write %2F
ADDRESS = re.compile(rf"hf://(?:(model|dataset)s/)?([\w.-]+(?:/[\w.-]+)?)(?:@({_REVISION}))?(?:/(.*?))?/?")


def _parts(source: str) -> tuple[str, str, str, str]:
    parts = ADDRESS.fullmatch(source)
    assert parts, "checked before the job starts"
    return parts[1] or "model", parts[2], unquote(parts[3] or "main"), parts[4] or ""


def _commit(source: str) -> str | None:
    """Return the source's current commit, if one plain request tells it. Any error is left to the Hub's real client."""
    import http.client
    import urllib.request

    env = os.environ
    kind, repository, revision, _ = _parts(source)
    if re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    if env.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        return None
    hub_home = env.get("HF_HOME") or os.path.join(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    token_file = Path(env.get("HF_TOKEN_PATH") or os.path.join(hub_home, "token")).expanduser()
    endpoint = (env.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    with suppress(OSError, ValueError, KeyError, TypeError, http.client.HTTPException):
        request = urllib.request.Request(f"{endpoint}/api/{kind}s/{repository}/revision/{quote(revision, safe='')}")
        if token := (env.get("HF_TOKEN") or (token_file.read_text() if token_file.exists() else "")).strip():
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with urllib.request.urlopen(request, timeout=5) as answer:
            return str(json.load(answer)["sha"])
    return None


def look(source: str, ignored: list[str]) -> tuple[str, Callable[[Path], None]]:
    kind, repository, revision, inside = _parts(source)
    commit = _commit(source)
    if not commit:
        from huggingface_hub import HfApi

        commit = str(HfApi().repo_info(repository, repo_type=kind, revision=revision, timeout=20).sha)

    def download(folder: Path) -> None:
        from huggingface_hub import snapshot_download

        files = folder / "repository"
        patterns = [inside, f"{inside}/*"] if inside else None
        left_out = [*ignored, *(f"{inside}/{pattern}" for pattern in ignored if inside)]
        snapshot_download(
            repository,
            repo_type=kind,
            revision=commit,
            local_dir=files,
            allow_patterns=patterns,
            ignore_patterns=left_out,
        )
        shutil.rmtree(files / ".cache", ignore_errors=True)
        found = files if "*" in inside else files / inside
        if not (found.is_file() or any(found.glob("*"))):
            raise FileNotFoundError(f"the repository has no {inside or 'files'}")
        found.rename(folder / "whole" / found.name)

    return commit, download
