"""The folders that nodes write to: one on a shared disk, or each node's own, with a replica for what must last."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from prefect_trainer.node import disks, files
from prefect_trainer.node.bootstrap import workdir
from prefect_trainer.node.errors import SetupError
from prefect_trainer.node.host.caches import Caches, Tree


class Outputs:
    def __init__(self, caches: Caches) -> None:
        self._caches = caches

    def take_shared(self, output: str, shown: str, job: str, attempt: int, resume: bool, word: str) -> None:
        """`word` is left there for the other hosts to find."""
        try:
            Path(output).mkdir(parents=True, exist_ok=True)
            workdir.take_output(Path(output), shown, job, attempt, resume)
            Path(output, workdir.OUR_FOLDER, job).mkdir(exist_ok=True)
            for earlier in Path(output, workdir.OUR_FOLDER, job).glob("seen-*"):
                earlier.unlink(missing_ok=True)
            Path(output, workdir.OUR_FOLDER, job, f"seen-{word}").touch()
        except OSError as error:
            raise SetupError(f"output: {output} cannot be written: {error.strerror}") from None

    def fill(self, output: str, code: Tree, links: dict[str, str], folders: list[str], afresh: bool) -> list[str]:
        """The code, a link to each input, and the folders that mounts need. Returns warnings."""
        top = Path(output)
        if afresh:
            files.remove_tree(top)
        (top / workdir.OUR_FOLDER).mkdir(parents=True, exist_ok=True)
        digests = {name: key.removesuffix("x") for name, key in code.items()}
        warnings = workdir.write_code(top, digests, lambda name, path: self._caches.write(code[name], path))
        for name, target in links.items():
            if os.path.isfile(target):  # it lies in a folder, so that it keeps its name
                name = f"{name}/{os.path.basename(target)}"
            workdir.link(top / "work" / name, Path(target), top / "work")
        for name in folders:
            (top / "work" / name).mkdir(parents=True, exist_ok=True)
        return warnings

    def look_for(self, paths: list[str], patience: float) -> list[str | None]:
        """`file`, `folder` or nothing for each. A network disk may show another host's work late."""
        disks.appear(paths, patience)
        return [None if not os.path.exists(path) else "file" if os.path.isfile(path) else "folder" for path in paths]

    def examine_replica(self, folder: str) -> dict[str, Any] | None:
        from prefect_trainer.node.store import manifests, replicas  # jobs on a shared disk need no such imports

        if not os.path.isdir(folder):
            return None
        store = replicas.DiskStore(Path(folder))
        whole = manifests.survey(store.sizes("checkpoints"), store.read).whole
        finished = [name.rpartition("/")[2] for name in store.sizes(replicas.FINISHED)]
        return {"order": whole[-1].order if whole else 0, "names": [each.name for each in whole], "finished": finished}

    def copy_replica(self, folder: str, source: str, token: str, patience: float) -> None:
        from prefect_trainer.node.store import replicas

        replicas.make_equal(Path(folder), source, token, patience)

    def merge_replica(self, folder: str) -> tuple[dict[str, str], list[str]]:
        from prefect_trainer.node.store import replicas, written

        return written.merge(replicas.DiskStore(Path(folder)))

    def refresh(self, folder: str) -> None:
        disks.refresh_tree(Path(folder))

    def remove(self, folder: str) -> None:
        files.remove_tree(Path(folder))
