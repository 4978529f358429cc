"""An env whose simulator is another program, at the far end of a TCP connection."""

import codecs
import json
import socket
import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from plugrl_async._base import network
from plugrl_async.errors import ProtocolError

_MAX_COUNT = 1 << 22
_BETWEEN_MESSAGES = " \t\r\n\0\ufeff"


class JsonSplitter:
    """Finds whole JSON objects in a stream that has no delimiters."""

    def __init__(self, limit: int) -> None:
        self._limit, self._text = limit, ""
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def feed(self, data: bytes) -> None:
        self._text += self._decode(data)

    def take(self) -> dict[str, Any] | None:
        """The next message, or None if it is not complete yet."""
        text = self._text = self._text.lstrip(_BETWEEN_MESSAGES)
        if text and text[0] != "{":
            raise ProtocolError(f"Expected a JSON object, but got {text[:40]!r}.")
        message, end = _first_object(text) if "}" in text else (None, 0)
        if (end or len(text)) > self._limit:
            raise ProtocolError(f"A message exceeds {self._limit} bytes (--env.max-message-kb).")
        self._text = text[end:]
        return message


def _first_object(text: str) -> tuple[dict[str, Any] | None, int]:
    """It and its length, or None and 0 if more text may yet complete it."""
    try:
        return json.JSONDecoder().raw_decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        # Text that was merely cut off fails at its end, or in a string that is still open.
        if isinstance(error, json.JSONDecodeError) and (
            error.pos > text.rindex("}") or error.msg.startswith("Unterminated string")
        ):
            return None, 0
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
