"""The helper that runs on a host, and the connection to it."""

import io
import socket

from prefect_trainer._remote.host.caches import Caches
from prefect_trainer._remote.host.wire import Wire
from prefect_trainer.engines.common.hosts.connection import as_socket
from prefect_trainer.local.waiting import in_background, in_parallel
from support.waiting import until


def test_an_answer_arrives_whole_though_both_sides_have_finished_before_it_is_read():
    near, far = socket.socketpair()
    here, there = (Wire(end.makefile("rb"), end.makefile("wb")) for end in (near, far))
    answer = b"x" * (1 << 20)  # more than a socket holds

    def reply(stream, _):
        in_background(lambda: (stream.read(), stream.write(answer), stream.end({})))

    in_background(here.listen)
    in_background(lambda: there.listen(reply))
    stream = here.call({})
    with near, far, as_socket(stream) as link, link.makefile("rb") as received:
        link.shutdown(socket.SHUT_WR)
        until(stream.has_ended.is_set)
        assert len(received.read()) == len(answer)
        near.shutdown(socket.SHUT_RDWR)


def test_jobs_that_race_for_an_image_convert_it_once(tmp_path):
    caches, wire, image = Caches(tmp_path, tmp_path, {}), Wire(io.BytesIO(), io.BytesIO()), tmp_path / "images/a.sif"
    convert = ["sh", "-c", 'echo once >> "$0"; sleep 0.2; echo whole > "$1"', str(tmp_path / "runs"), "{}"]
    in_parallel(lambda _: caches.make_image(wire.call({}), str(image), convert), range(4))
    assert ((tmp_path / "runs").read_text(), image.read_text()) == ("once\n", "whole\n")
