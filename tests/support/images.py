"""The test images: given by variables, or built from tests/Dockerfile."""

import hashlib
import io
import os
import tarfile
from pathlib import Path

from prefect_trainer.local.locks import locked

DOCKERFILE = Path(__file__).parents[1] / "Dockerfile"


def base_image(api, stage):
    return os.environ.get(f"TEST_{stage.upper()}_IMAGE") or build(api, DOCKERFILE.read_text(), target=stage)


def build(api, dockerfile, files=None, target=""):
    """An image on this engine, built once for each content. `files` maps names to text."""
    files = {"Dockerfile": dockerfile, **(files or {})}
    name = f"localhost/prefect-trainer-test:{hashlib.sha256(repr((files, target)).encode()).hexdigest()[:16]}"
    with locked(Path(os.environ["PREFECT_TRAINER_TEST_RUN"], f"{name.rpartition(':')[2]}.lock")):
        if not api.image(name):
            context = io.BytesIO()
            with tarfile.open(fileobj=context, mode="w") as tar:
                for file, text in files.items():
                    entry = tarfile.TarInfo(file)
                    entry.size, entry.mode = len(text.encode()), 0o755
                    tar.addfile(entry, io.BytesIO(text.encode()))
            params = {"t": name, "forcerm": "true"} | ({"target": target} if target else {})
            headers = {"Content-Type": "application/x-tar"}
            answer = api.call("POST", "/build", params=params, data=context.getvalue(), headers=headers, timeout=1800)
            assert api.image(name), answer.text
    return name
