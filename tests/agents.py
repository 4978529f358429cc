"""Agents for the tests."""

import json
import os
import sys
from pathlib import Path

import numpy as np

from plugrl_async import Agent, StopServing


class Keeper(Agent):
    """Answers 0, or by `choose`, and keeps all that it is given."""

    def __init__(self, choose=None, **settings):
        self.choose, self.requests, self.steps, self.events = choose, [], [], []
        vars(self).update(settings)

    def start(self):
        self.events.append("start")

    def act(self, request):
        self.requests.append(request)
        return np.zeros(len(request), int) if self.choose is None else self.choose(request)

    def learn(self, transitions):
        self.steps.append(transitions)

    def envs_gone(self, env_ids):
        self.events.append(("envs", env_ids.tolist(), self.rows))

    def connection_gone(self, connection):
        self.events.append(("connection", connection))

    def checkpoint(self):
        self.events.append("checkpoint")

    def stop(self):
        self.events.append("stop")

    @property
    def rows(self):
        return sum(map(len, self.steps))

    def has_lost(self, count):
        return sum(event[0] == "connection" for event in self.events) == count


class Reporter(Keeper):
    """Writes what it has seen into report.json. Its method `at` commits `fault`."""

    def __init__(self, at=None, fault="raise"):
        super().__init__()
        if at:
            setattr(self, at, getattr(self, f"_{fault}"))

    def stop(self):
        Path("report.json").write_text(json.dumps({"rows": self.rows, "events": self.events}))

    def _raise(self, *_):
        raise ArithmeticError("bad weights")

    def _finish(self, *_):
        raise StopServing

    def _exit(self, *_):
        sys.exit(0)

    def _vanish(self, *_):
        os._exit(0)

    def _die(self, *_):
        os.kill(os.getpid(), 9)
