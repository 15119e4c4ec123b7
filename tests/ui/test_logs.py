"""A job's output: all of it in its files, and a bounded share in Prefect."""

import json
import re
from types import SimpleNamespace

import pytest

from prefect_trainer import train
from prefect_trainer._remote.common import text
from prefect_trainer._remote.common.text import Lines
from prefect_trainer.reporting import log_share
from prefect_trainer.reporting.log_share import LogShare
from support.runs import Run
from support.servers import Relay
from support.waiting import until


def awkward_output(count):
    import os
    import sys
    import time

    os.write(1, "split ü".encode()[:-1])
    time.sleep(0.2)
    os.write(1, "ü".encode()[-1:] + b"\nnot text \xff\xfe\x00 here\n" + b"x" * 1_000_000 + b"\n")
    for n in range(1, 10_001):
        os.write(1, f"\rbar {n}/10000".encode())
    os.write(1, b"\n")
    sys.stdout.write("".join(f"line {n} of the flood\n" for n in range(count)))
    print("the very end")


def draw_until_seen():
    import os
    import time

    step = 0
    while not os.path.exists("seen"):
        step += 1
        os.write(2, f"\rbar {step}".encode())
        time.sleep(0.01)


def count_in_stages():
    import os
    import time

    for stage in range(3):
        for n in range(stage * 100, stage * 100 + 100):
            print(n)
        while not os.path.exists(f"go-{stage}"):
            time.sleep(0.05)


@pytest.mark.parametrize("count", [60_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
@pytest.mark.on("process", "docker")
def test_the_file_has_everything_and_prefect_a_share_that_says_what_it_left_out(site, prefect_server, count):
    state = train(site.job(awkward_output, kwargs={"count": count}), site.backend, return_state=True)
    lines, run = site.lines(state.result().id), Run.of(state)
    assert lines[:3] == ["split ü", "not text \ufffd\ufffd\0 here", "x" * 1_000_000]
    bars = [line for line in lines if line.startswith("bar")]
    assert bars[-1] == "bar 10000/10000"
    assert len(bars) < 10
    assert lines[3 + len(bars) :] == [*(f"line {n} of the flood" for n in range(count)), "the very end"]

    until(lambda: "the very end" in run.log())
    records = run.records()
    log = "\n".join(records)
    assert len(records) < 100
    assert max(len(json.dumps(record)) for record in records) < 24_000
    left_out = sum(int(n.replace(",", "")) for n in re.findall(r"\(([\d,]+) lines are left out here", log))
    assert left_out > count / 2
    assert left_out + log.count("[node-0 rank 0] ") == len(lines)
    assert "split ü" in log
    assert "more characters are left out" in log


@pytest.mark.on("process")
@pytest.mark.slow
def test_a_bar_is_seen_while_it_is_drawn(site):
    job_id, future = site.start(draw_until_seen)
    site.wait_for_line(job_id, "bar ")
    (site.output(site.client().get(job_id)) / "work/seen").touch()
    assert len(site.lines(future.result().id)) < 10


@pytest.mark.on("docker", "podman")
def test_silence_and_a_dropped_connection_lose_and_repeat_nothing(site, monkeypatch):
    from prefect_trainer.engines.container.transport import api

    # Half a second stands for minutes: a stream that is quiet for that long is given up, and opened again.
    monkeypatch.setitem(api.Api.logs.__kwdefaults__, "timeout", 0.5)
    opened, follow = [], type(site.engine).follow
    monkeypatch.setattr(type(site.engine), "follow", lambda *args: opened.append(1) or follow(*args))
    with Relay(site.api.address.removeprefix("unix://")) as relay:
        job_id, future = site.start(count_in_stages, client=site.client(host=f"tcp://127.0.0.1:{relay.port}"))
        for stage in range(3):
            site.wait_for_line(job_id, str(stage * 100 + 99))
            if stage == 1:
                relay.cut()
                relay.mend()
            before = len(opened)
            until(lambda before=before: len(opened) > before + 1)
            assert not future.done()
            site.api.call("POST", f"/exec/{touch(site, job_id, f'go-{stage}')}/start", {"Detach": True})
        assert future.result().status == "succeeded"
    assert site.lines(job_id) == [str(n) for n in range(300)]


def touch(site, job_id, name):
    """In the node, which may not share our files."""
    request = {"Cmd": ["touch", f"/workspace/{name}"]}
    return site.api.call("POST", f"/containers/{site.container(job_id, 'node-0')}/exec", request).json()["Id"]


def test_nested_bars_are_thinned_and_the_messages_between_them_are_kept():
    redraws = "".join(f"\n\rinner {n}\x1b[A\router {n}" for n in range(1000))
    drawn = f"\router 0{redraws}\n\rinner\x1b[Aa warning\n\rinner\x1b[A\r     \ra message\nplain\r\n"
    assert Lines().feed(drawn.encode()) == ["outer 0", "a warning", "a message", "plain"]


def test_half_a_line_is_not_shown_in_place_of_a_bar_that_has_ended(monkeypatch):
    lines = Lines()
    assert lines.feed(b"\rbar 1\rbar 2") + lines.feed(b"\nhalf a") == ["bar 2"]
    monkeypatch.setattr(text, "time", SimpleNamespace(monotonic=lambda: float("inf")))
    assert lines.due() + lines.feed(b" line\n") == ["half a line"]


def test_an_hour_of_flooding_stays_within_prefect_clouds_limits():
    share, sent = LogShare("hint", 0), []
    for tick in range(3600 * 4):
        share.add("\n".join([f"{tick} " + "語" * 60] * 50))
        sent += [(tick / 4, record) for record in share.due(tick / 4, pause=1)]
    share.add("the end")
    assert share.rest()[-1].endswith("the end")
    assert max(len(record.encode()) for _, record in sent) < 25_000
    assert max(sum(minute == when // 60 for when, _ in sent) for minute in range(60)) < 250
    assert sum(len(record) for _, record in sent) < 1.01 * (log_share.BURST + 3600 * log_share.RATE)
    assert sent[-1][0] > 3580


def test_ordinary_output_arrives_whole_and_batched():
    share, sent = LogShare("hint", 0), []
    for tick in range(6000):
        share.add(f"\x1b[32mstep {tick}\x1b[0m")
        sent += share.due(tick / 20, pause=1)
    assert "\n".join(sent + share.rest()).split("\n") == [f"step {tick}" for tick in range(6000)]
    assert len(sent) <= 300


def test_a_flood_that_comes_all_at_once_keeps_its_start_and_its_end():
    share = LogShare("hint", 0)
    share.add("\n".join(f"line {n}" for n in range(200_000)))
    lines = "\n".join(share.due(0, pause=1) + share.rest()).split("\n")
    assert (lines[0], lines[-1], sum("left out" in line for line in lines)) == ("line 0", "line 199999", 1)
