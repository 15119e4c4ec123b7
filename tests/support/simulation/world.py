"""A clock, a network and a disk."""

import heapq
import itertools
import random


class World:
    def __init__(self, seed, latency=0.05):
        self.dice, self.now, self._latency = random.Random(seed), 0.0, latency
        self._agenda, self._order = [], itertools.count()
        self.shards = {}  # a checkpoint's name to each writer's step
        self.complete = []  # names, oldest first

    def after(self, delay, action, *arguments):
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), action, arguments))

    def delay(self):
        """Mostly short, and now and then forty times as long."""
        return self.dice.random() * self._latency * (40 if self.dice.random() < 0.03 else 1)

    def run(self, until, limit):
        while not until():
            assert self._agenda and self.now < limit, "the job never ends"
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)


class Wire:
    """One direction of a TCP connection: in order, however late. Different wires overtake each other."""

    def __init__(self, world, receive, closed):
        self._world, self._receive, self._closed = world, receive, closed
        self._free_at, self._is_cut = 0.0, False

    def send(self, envelope):
        self._carry(self._receive, envelope)

    def close(self):
        self._carry(self._closed, False)

    def cut(self, node_timeout):
        """What is on its way is lost, and the far end finds out only by the heartbeats that it misses."""
        if not self._is_cut:
            self._is_cut = True
            self._world.after(node_timeout, self._closed, True)

    def _carry(self, action, *arguments):
        self._free_at = max(self._free_at + 1e-6, self._world.now + self._world.delay())
        self._world.after(self._free_at - self._world.now, lambda: self._is_cut or action(*arguments))
