"""The codec and the message rules, against well-formed and hostile frames."""

import json
import random
import struct
import tracemalloc
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from gymnasium import spaces

from plugrl_async._base.spaces import Tree
from plugrl_async.errors import ConfigError, ProtocolError
from plugrl_async.protocol import codec
from plugrl_async.protocol.actions import ActionReader, write_action
from plugrl_async.protocol.observation import WireFormat
from plugrl_async.protocol.spaces import actions_from_header, to_header
from tests import hostile


def test_the_bytes_are_plugrls():
    rows = np.arange(6, dtype="<f4").reshape(3, 2)
    message = {
        "a": rows.T,
        "g": codec.Gather(rows, np.array([2]), (2,)),
        "s": np.int16(3),
        "t": np.array(["é"]),
    }

    def array(data, dtype, shape):
        return {b"__ndarray__": True, b"data": data, b"dtype": dtype, b"shape": shape}

    assert msgpack.unpackb(codec.encode(message)) == {
        "a": array(struct.pack("<6f", 0, 2, 4, 1, 3, 5), "<f4", [2, 3]),
        "g": array(struct.pack("<2f", 4, 5), "<f4", [1, 2]),
        "s": {b"__npgeneric__": True, b"data": 3, b"dtype": "<i2"},
        "t": array("é".encode("utf-32-le"), "<U1", [1]),
    }
    decoded = codec.decode(codec.encode(message))
    assert (decoded["a"] == rows.T).all() and type(decoded["s"]) is np.int16


def packed_array(**changes):
    fields = {"data": bytes(8), "dtype": "<f4", "shape": [2], "__ndarray__": True, **changes}
    return msgpack.packb({"x": {key.encode(): value for key, value in fields.items()}})


HOSTILE = {
    "object dtype": packed_array(dtype="|O8", shape=[1]),
    "void dtype": packed_array(dtype="|V4"),
    "complex dtype": packed_array(dtype="<c8", shape=[1]),
    "structured dtype": packed_array(dtype="f4,f4", shape=[1]),
    "too few bytes": packed_array(shape=[3]),
    "negative size": packed_array(shape=[-1]),
    "vast and empty": packed_array(data=b"", shape=[0, 2**62, 2**62]),
    "vast with no item size": packed_array(data=b"", dtype="<U0", shape=[2**39]),
    "many dimensions": packed_array(shape=[1] * 99 + [2]),
    "not Unicode": packed_array(data=b"\xff" * 8, dtype="<U1"),
    "scalar overflow": msgpack.packb(
        {"x": {b"__npgeneric__": True, b"data": 999, b"dtype": "|u1"}}
    ),
    "deep nesting": b"\x91" * 100_000,
    "deep lists that claim much": b"\xdc\x10\x00" * 1000 + bytes(5000),
    "a vast list": b"\xdd\xff\xff\xff\xff",
    "vast bytes": b"\xc6\xff\xff\xff\xff",
    "a million maps": b"\x81\xa1x\xdc\x01\x00" + (b"\xdc\x10\x00" + b"\x80" * 4096) * 256,
    "an extension": b"\x81\xa1x\xd4\x01\x00",
    "a list as a key": b"\x81\x90\x00",
    "not a map": b"\x90",
    "trailing bytes": b"\x80\x00",
    "nothing": b"",
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_frames_are_refused_in_little_memory(name):
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            codec.decode(HOSTILE[name])
        assert tracemalloc.get_traced_memory()[1] < 48e6
    finally:
        tracemalloc.stop()


def test_mutated_frames_raise_only_protocol_errors():
    rng, frames, refused = random.Random(0), hostile.seed_frames(), 0
    for _ in range(4000):
        frame = bytearray(rng.choice(frames))
        for _ in range(rng.randint(1, 3)):
            frame[rng.randrange(len(frame))] = rng.randrange(256)
        refused += 1
        with suppress(ProtocolError):
            hostile.read_everything(bytes(frame))
            refused -= 1
    assert 0 < refused < 4000


DISCRETE, BOX, _ = hostile.ACTION_SPACES


@pytest.mark.parametrize(
    ("message", "space", "says"),
    [
        (hostile.action(np.zeros((1, 3), int)), DISCRETE, "shape"),
        (hostile.action(np.zeros((0, 2), int)), DISCRETE, "shape"),
        (hostile.action(np.zeros((1, 2, 1))), BOX, "shape"),
        (hostile.action(np.zeros((1, 2), int), (1, 0)), DISCRETE, "env_ids"),
        (hostile.action(np.array([[0, 3]])), DISCRETE, "3 is outside"),
        (hostile.action(np.array([[0, -1]])), DISCRETE, "-1 is outside"),
        (hostile.action(np.array([[0, 0.5]])), DISCRETE, "0.5 is outside"),
        (hostile.action(np.full((1, 2, 2), np.nan)), BOX, "NaN"),
        (hostile.action(np.full((1, 2, 2), 1e300)), BOX, "infinity"),
        (hostile.action([[0, 0]]), DISCRETE, "array of numbers"),
        (hostile.infer(), DISCRETE, "type 'action'"),
    ],
)
def test_malformed_actions_are_named(message, space, says):
    with pytest.raises(ProtocolError, match=says):
        ActionReader(space).read(codec.encode(message), np.arange(2), np.ones(2, bool))


@pytest.mark.parametrize("counts", [(), (7,), (7, 3)])
def test_an_answer_of_a_known_form_gets_the_same_checks(monkeypatch, counts):
    reader, ids, real = ActionReader(BOX), np.arange(2), np.ones(2, bool)
    values = np.ones((1, 2, 2), np.float32)
    reader.read(write_action(ids, values, 0.5, *[0] * len(counts)), ids, real)
    with monkeypatch.context() as patch:
        patch.delattr(codec, "decode")
        (actions,), *numbers = reader.read(write_action(ids, 2 * values, 0.25, *counts), ids, real)
        assert (actions == 2).all() and numbers == [0.25, *counts, None, None][:3]
        with pytest.raises(ProtocolError, match="NaN"):
            reader.read(write_action(ids, values * np.nan, 0.5, *counts), ids, real)
    frame = write_action(ids, values, 0.5, *counts)
    for k in range(len(frame)):  # whatever byte differs, a reader that has seen nothing agrees
        changed, outcomes = frame[:k] + bytes([frame[k] ^ 1]) + frame[k + 1 :], []
        for each in (reader, ActionReader(BOX)):
            try:
                outcomes.append(repr(each.read(changed, ids, real)))
            except ProtocolError as error:
                outcomes.append(str(error))
        assert outcomes[0] == outcomes[1]


def test_actions_are_cast_not_clipped_and_masked_rows_are_ignored():
    message = {"message_type": "action", "data": {"action": np.array([[[np.nan] * 2, [5.0, 0.5]]])}}
    actions = ActionReader(BOX).read(codec.encode(message), np.arange(2), np.arange(2) == 1)[0][0]
    assert actions.tolist() == [[[5, 0.5]]] and actions.dtype == np.float32


@pytest.mark.parametrize("dtype", ["0123456789", "2f4", "f4,f4", "object", 4])
def test_a_spaces_dtype_is_only_a_name(dtype):
    with pytest.raises(ProtocolError, match="dtype is refused"):
        actions_from_header([json.dumps({"type": "Discrete", "n": 2, "start": 0, "dtype": dtype})])


def test_action_spaces_fit_a_header():
    assert [actions_from_header(to_header(space)) for space in hostile.ACTION_SPACES] == [
        *hostile.ACTION_SPACES
    ]
    long = spaces.Box(-np.arange(1.0, 900), np.inf, dtype=np.float64)
    assert actions_from_header(to_header(long)) == spaces.Box(-1, np.inf, (899,), np.float64)


def test_any_space_of_arrays_maps_onto_the_wire():
    picture = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    space = spaces.Dict(
        cam=picture,
        stack=spaces.Box(0, 255, (2, 8, 8), np.uint8),
        arm=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2, 2))]),
        states=spaces.Dict(raw=picture),
    )
    tree, value = Tree(space), space.sample()
    obs = WireFormat(tree, "hi").one([leaf.pick(value, "") for leaf in tree.leaves])
    assert {k: v.shape for k, v in obs["images"].items()} == {
        "cam": (8, 8, 3),
        "stack.0": (8, 8, 1),
        "stack.1": (8, 8, 1),
    }
    assert {k: v.shape for k, v in obs["states"].items()} == {
        "arm.0": (1,),
        "arm.1": (4,),
        "raw": (192,),
    }
    assert (obs["images"]["stack.1"][..., 0] == value["stack"][1]).all() and obs["text"] == "hi"
    with pytest.raises(ConfigError, match="only arrays"):
        WireFormat(Tree(spaces.Sequence(picture)))
