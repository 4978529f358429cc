"""Well-formed frames to mutate, and every reader that a peer's frame can reach."""

from contextlib import suppress

import numpy as np
from gymnasium import spaces

from plugrl_async.errors import ProtocolError
from plugrl_async.protocol import codec, frames, messages
from plugrl_async.protocol.actions import ActionReader, write_action
from plugrl_async.protocol.spaces import actions_from_header, describe, rebuild, to_header
from plugrl_async.protocol.turns import Turns

ACTION_SPACES = spaces.Discrete(3), spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])


def observation(rows):
    images, states = {"a": np.zeros((rows, 2, 2, 1), np.uint8)}, {"s": np.zeros((rows, 3))}
    return {"images": images, "states": states, "text": np.full(rows, "hi")}


def infer(ids=(0, 1), **changes):
    head = {"env_indices": np.array(ids, np.int64), "step_ids": np.zeros(len(ids), np.int64)}
    return {"message_type": "infer", **head, "data": observation(len(ids)), **changes}


def feedback(ids=(0, 1), **changes):
    flags = np.zeros(len(ids), bool)
    data = {"obs": observation(len(ids)), "rewards": np.ones(len(ids), np.float32), "info": {}}
    data |= {"terminated": flags, "truncated": flags, **changes}
    return infer(ids, message_type="feedback", data=data)


def action(values, ids=(0, 1)):
    return {"message_type": "action", "data": {"env_ids": np.array(ids), "action": values}}


def packed_infer():
    picture = codec.Gather(np.arange(2048, dtype=np.uint8).reshape(2, -1), np.arange(2), (1024,))
    packed = frames.FramePacker([1024] * 2).pack(np.arange(2), [picture] * 2)
    obs = {**observation(2), "images": {"a": None, "b": None}}
    return infer(data=obs, packed_frames={**packed, "shapes": [[32, 32, 1]] * 2})


def seed_frames():
    nested = spaces.Dict(a=spaces.Tuple(ACTION_SPACES), b=spaces.Text(3), c=spaces.MultiBinary(2))
    metadata = {"features": ["masked-slots"], "action_horizon": np.int64(2), "lockstep": True}
    metadata |= {"info_keys": ["mask"], "action_dim": 2, "num_envs": 8}
    episode = {"r": np.zeros(2, np.float32), "l": np.zeros(2, np.int32)}
    examples = [
        infer(mask=np.ones(2, bool), reuse=np.zeros(2, bool)),
        feedback(info={"episode": episode, "restarted": np.zeros(2, bool)}),
        action(np.zeros((1, 2), np.int64)),
        action([np.zeros((1, 2), np.int64), np.zeros((1, 2, 2))]),
        codec.decode(KNOWN_ACTION),
        action(np.zeros((2, 2, 2), np.float32)),
        {"message_type": "metadata", "data": {**metadata, "server": "x"}},
        describe(nested),
        packed_infer(),
    ]
    return [bytes(codec.encode(e)) for e in examples] + [
        "".join(to_header(s)).encode() for s in ACTION_SPACES
    ]


KNOWN_ACTION = write_action(np.arange(2), np.zeros((2, 2, 2), np.float32), 0.5)


def read_action(frame, space):
    reader, rows = ActionReader(space), (np.arange(2), np.ones(2, bool))
    with suppress(ProtocolError):
        reader.read(KNOWN_ACTION, *rows)  # so that it may take its shortcut
    reader.read(frame, *rows)


def read_everything(frame):
    with suppress(ProtocolError):
        actions_from_header([frame.decode("latin-1")])
    message, turns = codec.decode(frame), Turns()
    readers = [
        messages.read_metadata,
        lambda m: messages.unpack_frames(m, frames.FrameUnpacker(1 << 24)),
        lambda m: turns.accept_infer(messages.read_infer(m)),
        lambda m: turns.accept_feedback(messages.read_feedback(m)),
        lambda m: rebuild(m, 1 << 16),
        *(
            lambda _, s=s: read_action(frame, s)
            for s in (*ACTION_SPACES, spaces.Tuple(ACTION_SPACES[:2]))
        ),
    ]
    for read in readers:
        with suppress(ProtocolError):
            read(message)
