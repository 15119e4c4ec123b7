"""What comes over a job's own ports, or from a store, is checked before it is used."""

import socket
from contextlib import ExitStack, closing

import pytest

from prefect_trainer._remote.agent.messages import Envelope
from prefect_trainer._remote.common import gate
from support.waiting import until

TOKEN = "0123456789abcdef" * 2
CHECKPOINT = "step-00000001-abc-attempt-1"


def test_only_so_many_callers_wait_and_one_with_the_token_still_gets_in_with_its_words_unread(monkeypatch):
    monkeypatch.setattr(gate, "MOST_WAITING", 4)
    monkeypatch.setattr(gate, "TOKEN_TIMEOUT", 600)
    with closing(gate.Gate(socket.create_server(("127.0.0.1", 0)), TOKEN)) as way_in, ExitStack() as stack:
        address = way_in.listener.getsockname()
        silent = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(8)]
        stack.enter_context(gate.connect(address, TOKEN, 60)).sendall(b"hello")
        (admitted,) = until(way_in.poll)
        assert stack.enter_context(admitted).recv(5) == b"hello"
        assert [caller.recv(1) for caller in silent[:4]] == [b""] * 4


@pytest.mark.parametrize("name", ["../../home", f"{CHECKPOINT}/..", "/etc", "", 7])
def test_a_peers_name_for_a_checkpoint_cannot_be_a_path(name):
    def discard(name):
        return Envelope.parse({"attempt": 1, "sender": 0, "kind": "Discard", "message": {"names": [name]}})

    assert discard(CHECKPOINT).message.names == [CHECKPOINT]
    assert discard(name) is None
