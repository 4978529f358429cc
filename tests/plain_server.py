"""A PlugRL v1 server written from the protocol alone, with its own codec, that audits its client.

It expects `Counter` envs. Each action is a number that the next observation must echo.
"""

import os
import threading
import traceback
from collections import defaultdict
from contextlib import contextmanager

import msgpack
import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve


def pack(message):
    def array(a):
        return {
            b"__ndarray__": True,
            b"data": a.tobytes(),
            b"dtype": a.dtype.str,
            b"shape": a.shape,
        }

    return msgpack.packb(message, default=array)


def unpack(frame):
    def hook(m):
        return (
            np.frombuffer(m[b"data"], m[b"dtype"]).reshape(m[b"shape"])
            if b"__ndarray__" in m
            else m
        )

    return msgpack.unpackb(frame, object_hook=hook)


def split(info, rows):
    """An info for each env. Every map must hold an array, and every array have a row for each."""
    assert any(isinstance(value, np.ndarray) for value in info.values()) or [*info] == ["episode"]
    parts = [split(value, rows) if isinstance(value, dict) else value for value in info.values()]
    return [dict(zip(info, row)) for row in zip(*parts, strict=True)]


@contextmanager
def serving(handler, port=0, **options):
    """A server of the websockets library on a thread. Yields its port."""
    server = serve(handler, "127.0.0.1", port, **options)
    (thread := threading.Thread(target=server.serve_forever, daemon=True)).start()
    try:
        yield server.socket.getsockname()[1]
    finally:
        server.shutdown()
        thread.join()
        for end in ("shutdown_watcher", "shutdown_notifier"):  # websockets 15 leaves a pipe open
            if isinstance(descriptor := getattr(server, end, None), int):
                os.close(descriptor)


class PlainServer:
    """`meddle(server, link, exchange)` runs before each action, and returns true to hang up."""

    def __init__(
        self, exchanges=30, horizon=1, used=None, meddle=None, port=0, tls=None, **metadata
    ):
        self.exchanges, self.horizon, self.used = exchanges, horizon, used or horizon
        self.meddle, self.metadata = meddle, {"action_horizon": horizon, **metadata}
        self.infers, self.feedbacks, self.requests, self.closes, self.errors = [], [], [], [], []
        self.transitions = defaultdict(list)  # by (connection, index)
        self._serving = serving(self._handle, port, max_size=None, ssl=tls)
        self.port = self._serving.__enter__()
        self.url = f"ws://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._serving.__exit__(None, None, None)
        assert not self.errors, self.errors

    def _handle(self, link):
        self.requests.append(link.request)
        try:
            self._converse(link, len(self.requests))
        except ConnectionClosed as closed:
            self.closes.append(closed.rcvd and closed.rcvd.code)
        except Exception as error:
            self.errors.append("".join(traceback.format_exception(error)))
            link.close(1001, "plugrl-server-stop")

    def _converse(self, link, connection):
        link.send(
            pack({"message_type": "metadata", "data": self.metadata, "padding": "x" * (2 << 20)})
        )
        owed, last, slots = {}, {}, None
        while True:
            infer = unpack(link.recv())
            ids = infer["env_indices"].tolist()
            assert infer["message_type"] == "infer" and ids and len(set(ids)) == len(ids)
            assert "mask" not in infer and ("reuse" in infer) == bool(self.metadata.get("features"))
            slots = slots or ids
            assert ids == slots or not self.metadata.get("lockstep")
            self.infers.append(infer)
            rows = iter(infer["data"]["states"]["obs"])
            actions = np.random.default_rng(len(self.infers)).integers(
                0, 99, (self.horizon, len(ids))
            )
            for k, (i, reused) in enumerate(zip(ids, infer.get("reuse", [False] * len(ids)))):
                assert i not in owed and (not reused or last[i] is not None)
                obs = last[i] if reused else next(rows)
                if i in last:  # no gap, and a reset used up no action
                    assert obs[1] == 0 if last[i] is None else (obs == last[i]).all()
                owed[i] = (obs, actions[:, k], infer["step_ids"][k])
            assert next(rows, None) is None
            if len(self.infers) > self.exchanges:
                return link.close(1001, "plugrl-server-stop")
            if self.meddle and self.meddle(self, link, len(self.infers)):
                return None
            link.send(
                pack(
                    {
                        "message_type": "action",
                        "data": {"env_ids": np.array(ids), "action": actions},
                    }
                )
            )
            self._read_feedback(unpack(link.recv()), connection, owed, last, slots)

    def _read_feedback(self, feedback, connection, owed, last, slots):
        ids, data = feedback["env_indices"].tolist(), feedback["data"]
        self.feedbacks.append(feedback)
        assert feedback["message_type"] == "feedback" and "mask" not in feedback
        assert data.keys() == {"obs", "rewards", "terminated", "truncated", "info"}
        assert (
            data["obs"].keys() == {"images", "states", "text"}
            and data["obs"]["text"].dtype.kind == "U"
        )
        assert data["rewards"].dtype == np.float32
        assert not ids or len(split(data["info"], len(ids))) == len(ids)
        assert data["obs"]["states"]["obs"].shape == (len(ids), 4) and (ids or not data["info"])
        assert ids == slots or not self.metadata.get("lockstep")
        for k, i in enumerate(ids):
            (before, chunk, step_id), after = owed.pop(i), data["obs"]["states"]["obs"][k]
            done, steps = data["terminated"][k] or data["truncated"][k], int(after[1] - before[1])
            assert after[0] == before[0] and feedback["step_ids"][k] == step_id
            assert data["rewards"][k] == sum(range(int(before[1]) + 1, int(after[1]) + 1))
            episode = {key: column[k] for key, column in data["info"]["episode"].items()}
            if steps:
                assert after[2] == chunk[steps - 1] and (
                    steps == self.used or (done and steps < self.used)
                )
                assert episode["mask"] == done
                assert not done or (episode["l"], episode["r"]) == (
                    after[1],
                    sum(range(int(after[1]) + 1)),
                )
            else:  # a restart marker
                assert self.metadata.get("lockstep")
                assert data["truncated"][k] and (after == before).all() and not episode["mask"]
            last[i] = None if done else after
            self.transitions[connection, i].append((steps, bool(done)))

    @property
    def steps(self):
        return sum(steps for chain in self.transitions.values() for steps, _ in chain)
