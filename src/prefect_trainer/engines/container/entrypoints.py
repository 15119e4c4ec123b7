"""How to start Python in an image whose ENTRYPOINT may set up its environment, or run something else.

Only trying it tells which. That is done once for an image and user, with no network and none of the user's files.
"""

from __future__ import annotations

import hashlib
import json
import posixpath
import re
import time
from concurrent.futures import wait
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from prefect_trainer._remote.common import files
from prefect_trainer.engines.container.staging.mounted import WORK
from prefect_trainer.engines.container.transport.api import Api, Refused
from prefect_trainer.engines.container.transport.helpers import helper_spec
from prefect_trainer.local.debug import log_ignored
from prefect_trainer.local.home import home, read_notes
from prefect_trainer.local.waiting import Progress, in_background
from prefect_trainer.spec.images import Image

ENTRYPOINT_TIMEOUT = 30
_DOUBT = 24 * 3600  # an entry point that gave no answer may only have been slow, so it is asked again
_PROBE = "import json,os,sys;print('\\nPROBE'+json.dumps([os.getpid(),os.getuid(),sys.executable,dict(os.environ)]))"
_NOT_ITS_DOING = {"HOME", "HOSTNAME", "PWD", "OLDPWD", "SHLVL", "TERM", "_", "container", "LC_CTYPE"}


def as_known(image: Image, user: str) -> Image | None:
    """Add to an image how to start its Python. Return None if its entry point has yet to be tried."""
    entrypoint, path = image.entrypoint, _notes(image, user)
    if not entrypoint or (entrypoint[:2] == ["/bin/sh", "-c"] and not re.search(r"\$\{?[@*0]", " ".join(entrypoint))):
        return image
    if re.fullmatch(r"(/.*/)?python(3[\d.]*)?", entrypoint[0]):
        return replace(image, python=entrypoint[:1])
    known = read_notes(path)
    if known.get("format") != 1 or ("python" not in known and time.time() - path.stat().st_mtime > _DOUBT):
        return None
    return replace(image, python=known.get("python", image.python), env=known.get("env", {}))


def learn(api: Api, image: Image, user: str, labels: dict[str, str], progress: Progress) -> Image:
    while not (known := as_known(image, user)):
        progress.note("Checking whether the image's ENTRYPOINT sets up an environment, once for this image")
        files.write_bytes(
            _notes(image, user), json.dumps({"format": 1, **_examine(api, image, user, labels, progress)}).encode()
        )
    if image.entrypoint and known == image:
        progress.note("The image's ENTRYPOINT does not run a command that it is given, so nodes start without it")
    return known


def _notes(image: Image, user: str) -> Path:
    return home("images") / f"{hashlib.sha256(f'{image.id} {user}'.encode()).hexdigest()[:32]}.json"


def _examine(api: Api, image: Image, user: str, labels: dict[str, str], progress: Progress) -> dict[str, Any]:
    users = dict.fromkeys((user, image.user or "0:0"))  # it may work only as the image's own
    for tried in users:
        if answer := _probe(api, image, tried, labels, progress):
            break
    else:
        return {}
    pid, uid, python, env = answer
    wanted = user.partition(":")[0]
    same_user = tried == user and (not wanted.isdigit() or int(wanted) == uid)
    paths = (
        posixpath.normpath(posixpath.join(image.workdir, part))
        for part in image.entrypoint
        if "." in part or "/" in part
    )
    hidden = any(PurePosixPath(path).is_relative_to(WORK) for path in paths)
    if pid == 1 and same_user and not hidden:
        return {"python": [*image.entrypoint, "python3"]}
    # It would swallow our signals, change the user, or lie under the working directory. Its variables will do.
    return {"python": [python], "env": {name: value for name, value in env.items() if name not in _NOT_ITS_DOING}}


def _probe(api: Api, image: Image, user: str, labels: dict[str, str], progress: Progress) -> Any:
    spec = helper_spec(image.id, [*image.entrypoint, "python3", "-c", _PROBE], labels)
    spec.user, spec.workdir = user, image.workdir
    container = api.create(spec)
    try:
        api.start(container)
        ended, deadline = in_background(lambda: api.wait(container)), time.monotonic() + ENTRYPOINT_TIMEOUT
        while not wait([ended], timeout=0.2).done and time.monotonic() < deadline:
            progress.check()
        answer = re.search(rb"^PROBE(\[.*)$", b"".join(api.logs(container, follow=False)), re.MULTILINE)
        return answer and json.loads(answer[1])
    except Refused:  # the entry point itself cannot be started
        log_ignored()
        return None
    finally:
        api.remove(container)
