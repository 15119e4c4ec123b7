"""A server that is busy, slow or broken. A real API server cannot be made so at will, so a small one stands in."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from prefect_trainer import EngineUnavailable, InvalidJob
from prefect_trainer.catalog import cluster_runtimes
from prefect_trainer.engines.kubernetes import api as cluster_api
from prefect_trainer.engines.kubernetes.api import Refused, log_in

HANG = 0


class Scripted(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append((self.command, self.path.partition("?")[0], self.headers["Authorization"]))
        status = self.server.statuses.pop(0)
        if status == HANG:
            self.server.over.wait()
            return
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"message": f"said {status}", "items": []}).encode())

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.asked, server.over = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": name, "user": {"token": name}} for name in ("one", "two")],
            "contexts": [
                {"name": "first", "context": {"cluster": "c", "user": "one", "namespace": "team"}},
                {"name": "second", "context": {"cluster": "c", "user": "two"}},
            ],
            "current-context": "first",
        }
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        yield server
        server.over.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("context", "namespace", "used", "token"),
    [(None, None, "team", "one"), ("second", None, "default", "two"), (None, "other", "other", "one")],
)
def test_the_context_gives_the_login_and_the_default_namespace(server, context, namespace, used, token):
    server.statuses = [200]
    log_in(None, context, namespace).items("pods")
    assert server.asked == [("GET", f"/api/v1/namespaces/{used}/pods", f"Bearer {token}")]


def test_429_and_5xx_are_tried_again_and_other_refusals_are_not(server):
    server.statuses, api = [429, 503, 200, 403], log_in(None, None, None)
    assert api.items("pods") == []
    with pytest.raises(Refused, match="said 403"):
        api.items("pods")
    assert len(server.asked) == 4


def test_a_server_that_keeps_failing_or_never_answers_is_unavailable(server, monkeypatch):
    monkeypatch.setattr(cluster_api, "TRIES", 2)
    server.statuses, api = [500, 500, HANG, HANG], log_in(None, None, None)
    with pytest.raises(EngineUnavailable, match="said 500"):
        api.items("pods")
    monkeypatch.setattr(cluster_api, "TIMEOUT", 0.3)
    with pytest.raises(EngineUnavailable, match="timed out"):
        api.items("pods")


def test_a_create_whose_answer_was_lost_is_no_conflict_but_a_taken_name_is(server):
    server.statuses, api = [504, 409, 200, 409], log_in(None, None, None)
    job = {"kind": "Job", "metadata": {"name": "mine"}}
    api.create(job)
    assert server.asked[-1][:2] == ("GET", "/apis/batch/v1/namespaces/team/jobs/mine")
    with pytest.raises(Refused, match="said 409"):
        api.create(job)


def test_a_cluster_without_kubeflows_definitions_is_no_catalog(server):
    server.statuses = [404] * 4
    assert cluster_runtimes.read("kubernetes://?optional=true") == []
    with pytest.raises(InvalidJob, match="no Kubeflow runtime definitions"):
        cluster_runtimes.read("kubernetes://")


def test_a_kubeconfig_that_is_not_yaml_is_refused_without_being_quoted(tmp_path):
    (tmp_path / "config").write_text("token: [hidden")
    with pytest.raises(InvalidJob, match="is not YAML") as caught:
        log_in(str(tmp_path / "config"), None, None)
    assert "hidden" not in str(caught.value)
