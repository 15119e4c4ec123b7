"""Mounts, in both of Docker's spellings."""

from __future__ import annotations

import os
import posixpath
import re
from pathlib import Path
from typing import Annotated, Literal, cast, get_args

from pydantic import AfterValidator, BaseModel

from prefect_trainer.spec.units import size_in_bytes

Kind = Literal["bind", "volume", "device", "tmpfs", "claim", "configmap", "secret"]
_KEYS = {"source": "src", "target": "dst", "destination": "dst", "ro": "readonly", "tmpfs-size": "size"}
_KEYS |= {"volume-nocopy": "nocopy", "subPath": "subpath"}
_FORMS = "write src:dst[:ro], or type=bind|volume|device|tmpfs,src=,dst=[,readonly]"


class Mount(BaseModel):
    type: Kind
    src: str = ""
    dst: str
    readonly: bool = False
    relabel: Literal["z", "Z"] | None = None
    size: int | None = None
    subpath: str | None = None  # of a claim
    nocopy: bool = False  # a new volume does not start with what the image has at `dst`

    def text(self) -> str:
        options = self.model_dump(exclude_defaults=True)
        return ",".join(key if value is True else f"{key}={value}" for key, value in options.items())

    def anchored(self, folder: Path = Path()) -> Mount:
        """Return the mount with a relative bind source resolved against `folder`.

        The current folder need not exist for an absolute source.
        """
        if self.type != "bind":
            return self
        return self.model_copy(update={"src": os.path.abspath(folder / os.path.expanduser(self.src))})


def parse_mount(text: str) -> Mount:
    options = _long_form(text) if re.match(r"[a-z-]+=", text) else _short_form(text)
    kind, source = options.pop("type", "bind"), options.pop("src", "")
    target = options.pop("dst", source if kind == "device" else "")
    readonly = options.pop("readonly", "false").lower()
    relabel = options.pop("relabel", None) if kind in ("bind", "volume") else None
    nocopy = options.pop("nocopy", "false").lower() if kind == "volume" else "false"
    size = options.pop("size", None) if kind == "tmpfs" else None
    subpath = options.pop("subpath", "").strip("/") if kind == "claim" else ""
    if ".." in subpath.split("/"):
        raise ValueError(f"{text!r}: subpath must stay inside the claim")
    if options or kind not in get_args(Kind):
        raise ValueError(f"{text!r}: unknown {'option' if options else 'type'} {next(iter(options), kind)!r}; {_FORMS}")
    if bool(source) == (kind == "tmpfs"):
        raise ValueError(f"{text!r}: a {kind} mount {'takes no' if source else 'needs a'} src")
    if kind == "volume" and not re.fullmatch(r"[a-zA-Z0-9][\w.-]+", source, re.ASCII):
        raise ValueError(f"{text!r}: {source!r} is not a volume's name. For a folder, write ./{source}")
    if not target.startswith("/") or not posixpath.normpath(target).strip("/"):
        raise ValueError(f"{text!r}: the destination must be an absolute path below /")
    if {readonly, nocopy} - {"", "true", "1", "false", "0"} or relabel not in (None, "z", "Z"):
        raise ValueError(f"{text!r}: readonly and nocopy are true or false, and relabel is z or Z")
    return Mount(
        type=cast(Kind, kind),
        src=source,
        dst=posixpath.normpath("/" + target.lstrip("/")),
        readonly=readonly in ("", "true", "1"),
        relabel=cast(Literal["z", "Z"] | None, relabel),
        size=size_in_bytes(size) if size else None,
        subpath=posixpath.normpath(subpath) if subpath else None,
        nocopy=nocopy in ("", "true", "1"),
    )


def anchored(mounts: list[str], folder: Path = Path()) -> list[str]:
    return [parse_mount(text).anchored(folder).text() for text in mounts]


def _long_form(text: str) -> dict[str, str]:
    # A comma parts two options only before a known word or a `key=`, so a path may hold one.
    pairs = (part.strip().partition("=") for part in re.split(r",(?=\s*(?:[a-z-]+=|subPath=|[a-z-]+\s*(?:,|$)))", text))
    return {_KEYS.get(key, key): value for key, _, value in pairs}


def _short_form(text: str) -> dict[str, str]:
    parts = text.split(":")
    if len(parts) not in (2, 3):
        raise ValueError(f"{text!r} is not a mount; {_FORMS}")
    is_path = "/" in parts[0] or parts[0].startswith((".", "~"))
    options = {"type": "bind" if is_path else "volume", "src": parts[0], "dst": parts[1]}
    flags = {"ro": {"readonly": "true"}, "rw": {}, "z": {"relabel": "z"}, "Z": {"relabel": "Z"}}
    for flag in parts[2].split(",") if parts[2:] else ():
        if flag not in flags:
            raise ValueError(f"{text!r}: unknown option {flag!r}; the options are ro, rw, z and Z")
        options |= flags[flag]
    return options


def _checked(text: str) -> str:
    parse_mount(text)
    return text


MountText = Annotated[str, AfterValidator(_checked)]


def covers_shm(mount: Mount) -> bool:
    """Return whether a mount puts something that others may use at /dev/shm, or below."""
    return mount.type != "tmpfs" and (mount.dst == "/dev" or f"{mount.dst}/".startswith("/dev/shm/"))
