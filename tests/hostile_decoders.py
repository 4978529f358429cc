"""Each decoder alone: well-formed sessions to damage, and a function that plays one.

A session is a list of frames. Playing it returns how many were accepted, and raises for any
outcome but a result or a refusal.
"""

import json
from collections import deque
from contextlib import contextmanager, suppress
from functools import cache
from types import SimpleNamespace

import gymnasium as gym
import msgpack
import numpy as np
from gymnasium import spaces

from plugrl_async import AsyncVectorEnvWithSkipping
from plugrl_async.errors import ProtocolError
from plugrl_async.protocol import codec, frames, messages
from plugrl_async.protocol.actions import ActionReader, write_action
from plugrl_async.protocol.forms import FormDecoder
from plugrl_async.protocol.spaces import actions_from_header, describe, from_header, rebuild
from plugrl_async.remote.host import EnvHost
from plugrl_async.remote.results import ResultPacker
from plugrl_async.remote.source import RemoteSource
from plugrl_async.remote.wire import to_data
from plugrl_async.vector.env import SkippingVectorEnv, State
from plugrl_async.vector.waiting import Quorum
from tests import hostile

IDS = np.arange(2)
NESTED = spaces.Tuple(hostile.ACTION_SPACES[:2])


def _accepted(read, session):
    """A refusal ends the connection."""
    for count, frame in enumerate(session):
        try:
            read(frame)
        except ProtocolError:
            return count
    return len(session)


def action_sessions():
    whole, real = np.ones((2, 2), np.int64), np.ones((2, 2, 2), np.float32)
    answers = whole, whole[..., None], real, real.astype(np.int64), [whole, real]
    return [
        [write_action(IDS, answer, *numbers) for numbers in session]
        for answer in answers
        for session in ([(0.5,), (0.25,)], [(0.5, 1), (0.25, 300)])
    ]


def read_actions(session):
    """A reader that has seen earlier answers, and so skips decoding, agrees with a new one."""

    def outcome(reader, frame):
        with suppress(ProtocolError):
            columns, *numbers = reader.read(frame, IDS, len(frame) % 2 >= IDS)
            return [(c.dtype, c.shape, c.tobytes()) for c in columns], repr(numbers)

    accepted = 0
    for space in (*hostile.ACTION_SPACES, NESTED):
        reader = ActionReader(space)
        for frame in session:
            result = outcome(reader, frame)
            assert result == outcome(ActionReader(space), frame)
            accepted += result is not None
    return accepted


def space_sessions():
    box, few = spaces.Box(0, np.arange(1, 4), dtype=np.uint8), spaces.Discrete(3, start=1)
    others = spaces.Sequence(box, stack=True), spaces.Graph(box, few), spaces.OneOf([box, few])
    nested = spaces.Dict(a=NESTED, b=spaces.Text(3), c=spaces.MultiBinary([2, 2]))
    described = [*map(describe, (*hostile.ACTION_SPACES, *others, nested, NESTED))]
    return [[codec.encode(data), json.dumps(data).encode()] for data in described]


def read_spaces(session):
    """As a host's hello carries them, and as a client's headers do."""

    def as_text(frame):
        with suppress(Exception):
            return json.dumps(msgpack.unpackb(frame))
        return frame.decode("latin-1")

    readers = [
        lambda frame: rebuild(codec.decode(frame), 1 << 16),
        lambda frame: from_header([as_text(frame)], 1 << 16),
        lambda frame: actions_from_header([as_text(frame)]),
    ]
    return sum(_accepted(read, [frame]) for read in readers for frame in session)


def frame_sessions():
    film = np.repeat(np.arange(8, dtype=np.uint8), 1024).reshape(8, -1)
    packer, session = frames.FramePacker([1024] * 3), []
    for stack in ([0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 1, 2], [5, 6, 6]):
        packed = packer.pack(IDS, [codec.Gather(film, IDS + k, (1024,)) for k in stack])
        obs = {**hostile.observation(2), "images": dict.fromkeys("abc")}
        message = {"data": {"obs": obs} if session else obs}
        session.append(codec.encode(message | {frames.KEY: packed | {"shapes": [[32, 32, 1]] * 3}}))
    return [session, session[:1]]


def read_frames(session):
    unpacker = frames.FrameUnpacker(1 << 20)
    return _accepted(lambda frame: messages.unpack_frames(codec.decode(frame), unpacker), session)


def form_sessions():
    return [[frame, frame, frame] for frame in hostile.seed_frames()]


def read_forms(session):
    """A decoder that knows forms, and so skips parsing, agrees with plain decoding."""

    def outcome(decode, frame):
        with suppress(ProtocolError), np.printoptions(threshold=1 << 20, floatmode="unique"):
            return repr(decode(frame))

    decoder, accepted = FormDecoder(), 0
    for frame in session:
        result = outcome(decoder.decode, frame)
        assert result == outcome(codec.decode, frame)
        accepted += result is not None
    return accepted


def message_sessions():
    return [[frame] for frame in hostile.seed_frames()]


def read_messages(session):
    return _accepted(hostile.read_everything, session)


class Varied(gym.Env):
    """Has every kind of result that a host can send."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (2, 32, 32), np.uint8), at=spaces.Discrete(9), say=spaces.Text(5)
    )

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.step(0)[0], {"goal": {"at": np.ones(2)}, "name": "a"}

    def step(self, action):
        self.t += 1
        obs = {"picture": np.full((2, 32, 32), self.t, np.uint8), "at": self.t, "say": "hi"}
        return obs, 1.0, self.t + action >= 5, False, {"t": self.t, "x": np.float32(0.5)}


@cache
def _hello_and_sessions():
    options = {"backend": "inline", "autoreset_mode": "SameStep"}
    with AsyncVectorEnvWithSkipping([Varied] * 2, **options) as envs:
        source, sessions = envs.source, []
        for packs_frames in (False, True):
            packer = ResultPacker(source.table.tree, packs_frames)
            sessions.append([])
            source.reset(source.table.all, [0, 1], None)
            for _ in range(4):
                source.ready(Quorum())
                sessions[-1].append(codec.encode(packer.pack(source.take())))
                source.submit(IDS, [IDS])
            source.ready(Quorum())
        infos = {"x": np.ones((2, 3)), "_x": IDS == 0, "goal": {"at": IDS}}
        block = {"extras": to_data({0: {"block_info": (2, infos)}})}
        sessions.append([codec.encode(codec.decode(sessions[0][0]) | block), *sessions[0][1:3]])
        return EnvHost(envs, None)._hello, sessions


def result_sessions():
    return _hello_and_sessions()[1]


@contextmanager
def client(**changes):
    """The client of `serve-envs`, after a hello with these changes, and with a reset pending.

    Gives a function that takes a host's message as far as the batch that the user gets.
    """

    def read(message):
        if frames.KEY in message:
            message[frames.KEY] = unpacker.unpack(message[frames.KEY])
        links.inbox.append((0, message | {"type": "rows"}))
        batch = envs.recv(0)
        envs.send(IDS[: len(batch)], batch.env_ids)
        return batch

    unpacker = frames.FrameUnpacker(0)
    hello = _hello_and_sessions()[0] | changes
    hello |= {"type": "hello", "url": "it", "outbox": 1, "unpacker": unpacker}
    links = SimpleNamespace(inbox=deque([(0, hello)]), wake_up=SimpleNamespace(wait=bool))
    links.send = links.close = lambda *_, **__: None
    source = RemoteSource(links, 1, 1.0, None)
    with SkippingVectorEnv(source, 0.0, None, "last", True, True) as envs:
        envs._state = State.READY
        source.reset(source.table.all, [0] * envs.num_envs, None)
        yield read


def read_results(session):
    accepted = 0
    for block_starts in (None, 0 * IDS):
        with client(block_starts=block_starts) as read:
            accepted += _accepted(lambda frame: read(codec.decode(frame)), session)
    return accepted


DECODERS = {
    "messages": (message_sessions, read_messages),
    "forms": (form_sessions, read_forms),
    "actions": (action_sessions, read_actions),
    "spaces": (space_sessions, read_spaces),
    "frames": (frame_sessions, read_frames),
    "results": (result_sessions, read_results),
}
