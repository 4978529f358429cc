"""A PlugRL v1 client that knows none of our extensions, for tests to drive by hand."""

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.plain_server import pack, unpack


def observation(ids, step=0, width=3, **images):
    """Each row tells its env and its step. Without rows, the text is float64."""
    states = np.zeros((len(ids), width), np.float32)
    states[:, 0], states[:, 1] = ids, step
    return {"images": images, "states": {"obs": states}, "text": np.asarray(["go"] * len(ids))}


class PlainClient:
    def __init__(self, url, **options):
        self._link = connect(url, proxy=None, compression=None, max_size=None, **options)

    def __enter__(self):
        self.socket = self._link.__enter__()
        self.metadata = unpack(self.socket.recv(60))["data"]
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, kind, ids, data, **more):
        head = {"env_indices": np.array(ids, np.int64), "step_ids": np.zeros(len(ids), np.int64)}
        self.socket.send(pack({"message_type": kind, **head, "data": data, **more}))

    def ask(self, ids, obs=None, reuse=None):
        sent = ids if reuse is None else [i for i, reused in zip(ids, reuse) if not reused]
        more = {} if reuse is None else {"reuse": np.array(reuse)}
        self.send("infer", ids, obs or observation(sent), **more)

    def answer(self, timeout=60):
        return unpack(self.socket.recv(timeout))["data"]

    def infer(self, ids, obs=None, reuse=None):
        self.ask(ids, obs, reuse)
        data = self.answer()
        assert data["env_ids"].tolist() == [*ids] and data["action"].shape[1] == len(ids)
        return data["action"]

    def feedback(self, ids, done=(), info=None, obs=None):
        data = {"obs": obs or observation(ids, 1), "rewards": np.ones(len(ids), np.float32)}
        data |= {"terminated": np.isin(ids, done), "truncated": np.zeros(len(ids), bool)}
        self.send("feedback", ids, data | {"info": info or {}})

    def last_words(self):
        """A text frame if one comes next, or else the code and reason of the close."""
        try:
            return self.socket.recv(60)
        except ConnectionClosed as closed:
            return closed.rcvd.code, closed.rcvd.reason
