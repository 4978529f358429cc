"""An env whose simulator is another program, at the far end of a TCP connection."""

import json
import re
import socket
import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from plugrl_async._base import network
from plugrl_async.errors import ProtocolError

_MAX_COUNT = 1 << 22
_MARKS = re.compile(rb'[{}"\\]')


class JsonSplitter:
    """Finds whole JSON objects in a stream that has no delimiters."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._data = bytearray()
        self._at = self._depth = 0
        self._quoted = False

    def feed(self, data: bytes) -> None:
        self._data += data

    def take(self) -> dict[str, Any] | None:
        data = self._data
        if not self._at:
            del data[: len(data) - len(data.lstrip(b" \t\r\n\0\xef\xbb\xbf"))]
            if data and data[0] != ord("{"):
                raise ProtocolError(f"Expected a JSON object, but got {bytes(data[:40])!r}.")
        end = None
        while end is None and (mark := _MARKS.search(data, self._at)):
            self._at = mark.end() + (mark[0] == b"\\")
            if mark[0] == b'"':
                self._quoted = not self._quoted
            elif not self._quoted and mark[0] != b"\\":
                self._depth += 1 if mark[0] == b"{" else -1
                end = None if self._depth else self._at
        if (end or len(data)) > self._limit:
            raise ProtocolError(f"A message exceeds {self._limit} bytes (--env.max-message-kb).")
        if end is None:
            self._at = max(self._at, len(data))
            return None
        text, self._at = bytes(data[:end]), 0
        del data[:end]
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ProtocolError(f"A message is not JSON ({error}): {text[:60]!r}") from None


class OutsideEnv(gymnasium.Env):
    """The simulator starts each episode by itself, and then sends its first observation."""

    def __init__(self, host: str, port: int, limit: int) -> None:
        self._name = f"The simulator on port {port}"
        with network.listen(host, port) as listener:
            print(f"Waiting for a simulator on {host}:{port}", file=sys.stderr, flush=True)
            self._socket, _ = listener.accept()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        network.prepare_connection(self._socket)
        self._splitter = JsonSplitter(limit)
        self._current: np.ndarray | None = None  # the observation of an episode under way
        hello = self._receive("actionCount", "observationCount")
        counts = hello["actionCount"], hello["observationCount"]
        if not all(type(count) is int and 0 < count <= _MAX_COUNT for count in counts):
            raise ProtocolError(f"{self._name} sent the counts {counts}. They must be above 0.")
        self.action_space = spaces.Box(-1, 1, counts[:1], np.float32)
        self.observation_space = spaces.Box(-np.inf, np.inf, counts[1:], np.float32)

    def _receive(self, *keys: str) -> dict[str, Any]:
        while (message := self._splitter.take()) is None:
            if not (data := self._socket.recv(1 << 16)):
                raise ConnectionError(f"{self._name} has left. Start it again.")
            self._splitter.feed(data)
        if missing := [key for key in keys if key not in message]:
            raise ProtocolError(f"{self._name} sent a message without {', '.join(missing)}.")
        return message

    def _observation(self, message: dict[str, Any]) -> np.ndarray:
        obs = np.array(message["observation"], np.float32)
        if obs.shape != self.observation_space.shape or not np.isfinite(obs).all():
            raise ProtocolError(
                f"{self._name} must send {self.observation_space.shape} finite numbers as its "
                f"observation, and sent {np.array2string(obs, threshold=8)}."
            )
        return obs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """The interface cannot ask for a reset, so one in mid-episode just goes on from there."""
        if self._current is None:
            self._current = self._observation(self._receive("observation"))
        return self._current, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._socket.sendall(json.dumps({"action": np.asarray(action).tolist()}).encode())
        message = self._receive("observation", "reward", "terminated", "truncated")
        flags = message["terminated"], message["truncated"]
        names, values = message.get("extraValueNames") or [], message.get("extraValues") or []
        if any(flag not in (True, False) for flag in flags) or len(names) != len(values):
            raise ProtocolError(f"{self._name} must send two bools, and a name per extra value.")
        obs = self._observation(message)
        self._current = None if any(flags) else obs
        info = {str(name): value for name, value in zip(names, values)}
        return obs, float(message["reward"]), bool(flags[0]), bool(flags[1]), info

    def close(self) -> None:
        self._socket.close()
