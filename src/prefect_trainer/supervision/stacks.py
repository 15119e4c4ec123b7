"""From the ranks' stacks to a sentence that names the odd one out, and a text in which equal ones are folded."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from prefect_trainer._remote.protocol.frames import Dump

MOST_NAMED = 5  # places, in the sentence
_THREAD = re.compile(r"^(?:Current thread|Thread|Stack) .*:$", re.MULTILINE)
_CALL = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4}|U000[0-9a-f]{5})")
_OURS = re.compile(r"^<(string|frozen runpy)>$|/prefect_trainer/(node|_remote)/|/runpy\.py$")
_LIBRARY = re.compile(
    r"^<frozen |/(site|dist)-packages/|/lib(64)?/python\d|/prefect_trainer/(node|_remote)/|^<string>$"
)
_COLLECTIVE = re.compile(
    r"/torch/(distributed/|autograd/|nn/parallel/)|/jax/experimental/multihost|/xgboost/collective"
)
_LAUNCHER = re.compile(r"/torch/distributed/(run|launch)\.py$|/accelerate/commands/|/deepspeed/launcher/")
_FROZEN = "frozen, stopped by a signal or a debugger"
_STATES = {"T": _FROZEN, "t": _FROZEN, "D": "frozen, waiting in the kernel for a disk or a driver"}


class Call(NamedTuple):
    file: str
    line: str
    function: str

    @property
    def place(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}"


Thread = tuple[Call, ...]  # the innermost call first


class Whereabouts(NamedTuple):
    """A phrase for where a rank is, in the singular and the plural."""

    of_one: str
    of_several: str
    is_waiting: bool = False  # for other ranks


@dataclass(frozen=True)
class Overview:
    """A summary of all ranks' stacks.

    `sentence` is empty if no rank has anything to tell. `odd_one` is a node's name and a rank.
    """

    sentence: str
    stacks: str
    odd_one: tuple[str, int] | None


def overview(nodes: Mapping[str, list[Dump] | None]) -> Overview:
    """Summarize the stack dumps of all nodes. None stands for a node that did not answer."""
    by_rank: dict[int, list[Dump]] = defaultdict(list)
    nodes_by_rank: dict[int, str] = {}
    for name, dumps in nodes.items():
        for dump in dumps or ():
            by_rank[dump.rank].append(dump)
            nodes_by_rank[dump.rank] = name
    places: dict[Whereabouts, list[int]] = defaultdict(list)
    folded: dict[tuple[str, tuple[Thread, ...]], list[int]] = defaultdict(list)
    for rank, dumps in sorted(by_rank.items()):
        lead, *others = sorted(dumps, key=_precedence)
        places[_whereabouts(lead)].append(rank)
        folded["", _threads(lead)].append(rank)
        for threads in dict.fromkeys(map(_threads, others)):
            folded["another process of ", threads].append(rank)
    ordered = sorted(places.items(), key=lambda item: (not item[0].is_waiting, -len(item[1])))
    parts = [f"{_ranks(ranks)} {place.of_several if ranks[1:] else place.of_one}" for place, ranks in ordered]
    if len(parts) > MOST_NAMED:
        parts[2 : 2 - MOST_NAMED] = [f"others are in {len(parts) - MOST_NAMED} more places"]
    if silent := [name for name, dumps in nodes.items() if dumps is None]:
        parts.append(f"{', '.join(silent[:8])}{' and more' if silent[8:] else ''} did not answer")
    stacks = [_text(f"{start}{_ranks(ranks)}", threads) for (start, threads), ranks in folded.items() if threads]
    is_telling = any(dump.text or dump.state in _STATES for dumps in by_rank.values() for dump in dumps)
    odd = None if silent else _odd_one(ordered)
    return Overview(
        "; ".join(parts) if is_telling else "", "\n".join(stacks), None if odd is None else (nodes_by_rank[odd], odd)
    )


def _odd_one(places: list[tuple[Whereabouts, list[int]]]) -> int | None:
    """Return the one rank that the others wait for, or the one that is not where all others are."""
    working = [rank for place, ranks in places if not place.is_waiting for rank in ranks]
    if len(working) == 1 and len(places) > 1:
        return working[0]
    groups = sorted((ranks for _, ranks in places), key=len)
    return groups[0][0] if len(groups) == 2 and len(groups[0]) == 1 < len(groups[1]) else None


def _precedence(dump: Dump) -> tuple[bool, bool, int]:
    """Return a sort key that puts first the process which best represents its rank."""
    is_launcher = any(_LAUNCHER.search(call.file) for thread in _threads(dump) for call in thread)
    return not dump.is_in_group, is_launcher, dump.pid


def _threads(dump: Dump) -> tuple[Thread, ...]:
    """Parse a dump's threads: the main one, which Python writes last, and then those that run the user's code."""
    text = _ESCAPE.sub(lambda found: chr(int(found[1][1:], 16)), dump.text)
    threads = [tuple(map(Call._make, _CALL.findall(block))) for block in reversed(_THREAD.split(text))]
    threads = [thread for thread in threads if thread]
    return (*threads[:1], *sorted({thread for thread in threads[1:] if _users_call(thread)}))


def _users_call(thread: Thread) -> Call | None:
    return next((call for call in thread if not _is_library(call)), None)


def _is_library(call: Call) -> bool:
    return bool(_LIBRARY.search(call.file) or _COLLECTIVE.search(call.file))


def _whereabouts(dump: Dump) -> Whereabouts:
    threads = _threads(dump)
    if not threads:
        if state := _STATES.get(dump.state):
            return Whereabouts(f"is {state}", f"are {state}")
        if dump.state in ("X", "Z"):
            return Whereabouts("has exited", "have exited")
        return Whereabouts("gave no Python stack", "gave no Python stack")
    if dump.holds_gil:
        where = " or ".join(dict.fromkeys(map(_where, threads[:4])))
        return Whereabouts(f"holds the GIL in {where}", f"hold the GIL in {where}")
    innermost, users = threads[0][0], _users_call(threads[0]) or threads[0][0]
    if _COLLECTIVE.search(innermost.file):
        where = f"{'backward' if '/autograd/' in innermost.file else innermost.function} ({users.place})"
        return Whereabouts(f"waits in {where}", f"wait in {where}", is_waiting=True)
    return Whereabouts(f"is in {_where(threads[0])}", f"are in {_where(threads[0])}")


def _where(thread: Thread) -> str:
    call = _users_call(thread) or thread[0]
    return f"{call.function} ({call.place})"


def _ranks(ranks: Iterable[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    spans = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return f"{'ranks' if len(runs) > 1 or runs[0][1:] else 'rank'} {', '.join(spans)}"


def _text(title: str, threads: tuple[Thread, ...]) -> str:
    def lines(thread: Thread) -> Iterator[str]:
        calls = list(thread)
        while calls[1:] and _OURS.search(calls[-1].file):
            calls.pop()
        return (f'  File "{call.file}", line {call.line}, in {call.function}\n' for call in reversed(calls))

    return f"{title} (most recent call last):\n" + " and on another thread:\n".join(
        "".join(lines(each)) for each in threads
    )
