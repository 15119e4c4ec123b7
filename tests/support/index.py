"""A private package index that an engine's nodes can reach. It runs as a job, so its log lists its requests."""

import base64
import io
import random
import uuid
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass

PASSWORD = "p/ss@w#rd-0123456789"


@dataclass
class Index:
    package: str  # a new name each time, so that no test meets another's install
    url: str
    job_id: str
    settings: dict  # for a client whose nodes reach it


def wheel(name):
    facts = f"{name}-1.0.dist-info"
    files = {
        "greeting.py": "TEXT = 'hello'\ndef main():\n    print(TEXT)\n",
        f"{facts}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{facts}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{facts}/entry_points.txt": "[console_scripts]\ngreet = greeting:main\n",
    }
    files[f"{facts}/RECORD"] = "".join(f"{file},,\n" for file in (*files, f"{facts}/RECORD"))
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as contents:
        for file, text in files.items():
            contents.writestr(file, text)
    return archive.getvalue()


def wheel_file():
    """In the current folder, under a name that nothing has cached."""
    name = f"greeting{uuid.uuid4().hex[:10]}"
    with open(path := f"{name}-1.0-py3-none-any.whl", "wb") as file:
        file.write(wheel(name))
    return path


def serve(name, content, login, held):
    """If `held`, a download waits for a file called `go`."""
    import os
    import time
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    file = f"{name}-1.0-py3-none-any.whl"
    pages = {f"/simple/{name}/": f'<!DOCTYPE html><a href="/{file}">{file}</a>'.encode()}
    pages[f"/{file}"] = base64.b64decode(content)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status = 401 if self.headers["Authorization"] != login else 200 if self.path in pages else 404
            body = pages[self.path] if status == 200 else b""
            self.send_response(status)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            while held and self.path.endswith(".whl") and not os.path.exists("go"):
                time.sleep(0.05)
            self.wfile.write(body)

    host = os.environ["TRAINER_HEAD_HOST"]
    server = ThreadingHTTPServer((host, 0), Handler)
    print(f"serving on {host}:{server.server_port}")
    server.serve_forever()


@contextmanager
def package_index(site, held=False):
    name, settings = f"greeting{uuid.uuid4().hex[:10]}", {}
    if site.name != "process":
        settings = {"network": name, "subnet_pool": f"10.214.{random.randrange(64) * 4}.0/22"}
    login = "Basic " + base64.b64encode(f"user:{PASSWORD}".encode()).decode()
    kwargs = {"name": name, "content": base64.b64encode(wheel(name)).decode(), "login": login, "held": held}
    job_id, _ = site.start(serve, client=site.client(**settings), kwargs=kwargs)
    try:
        site.wait_for_line(job_id, "serving on")
        address = site.lines(job_id, regex="serving on")[0].split()[-1]
        yield Index(name, f"http://user:${{INDEX_PASSWORD}}@{address}/simple", job_id, settings)
    finally:
        for result in reversed(site.own_jobs()):
            site.client().stop(result.id)
        if settings:
            for image in package_images(site):
                site.api.delete(f"/images/{image}")
            site.api.delete(f"/networks/{name}")


def package_images(site):
    """The images that this test's jobs have made."""
    labels = [f"prefect-trainer.job={result.id}" for result in site.own_jobs()]
    return [image["Id"] for label in labels for image in site.api.labelled("/images/json", label)]
