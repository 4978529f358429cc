"""Decoding by remembered forms, against plain decoding."""

import msgpack
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from plugrl_async.errors import ProtocolError
from plugrl_async.protocol import codec
from plugrl_async.protocol.forms import FormDecoder
from tests import hostile
from tests.plain_server import pack


@pytest.mark.parametrize("encode", [codec.encode, pack])
def test_only_the_first_message_of_a_form_is_parsed(encode, monkeypatch):
    decoder, rng = FormDecoder(), np.random.default_rng(0)
    sent = [hostile.feedback(rng.permutation(3), rewards=rng.random(3)) for _ in range(5)]
    first = decoder.decode(encode(sent[0]))
    first["data"]["obs"].clear()  # what a reader does with a message must not reach the next
    monkeypatch.setattr(codec, "decode", None)
    for message in sent:
        decoded = decoder.decode(encode(message))
        assert data_equivalence(decoded, message, exact=True)
        assert decoded.pop("data")["rewards"].flags.aligned


def test_text_is_checked_in_every_message():
    decoder, frame = FormDecoder(), codec.encode({"text": np.array(["abc"])})
    assert decoder.decode(frame)["text"] == "abc"
    with pytest.raises(ProtocolError, match="not Unicode"):
        decoder.decode(frame[:-1] + b"\xff")


def test_a_repeated_key_means_the_same_every_time():
    key, (one, two) = msgpack.packb("x"), (codec.encode({"x": np.array([n])})[3:] for n in (1, 2))
    decoder, frame = FormDecoder(), b"\x82" + key + one + key + two
    assert [decoder.decode(frame)["x"].item() for _ in range(3)] == [2, 2, 2]


def test_packed_frames_of_any_length_have_one_form(monkeypatch):
    decoder, message = FormDecoder(), hostile.packed_infer()
    frames = []
    for size in (20, 0, 1, 3000):
        message["packed_frames"] |= {"data": b"x" * size, "origins": bytes([size % 4]) * 4}
        frames.append(codec.encode(message))
    expected = [*map(codec.decode, frames)]
    decoder.decode(frames[0])
    with pytest.raises(ProtocolError):
        decoder.decode(frames[3].replace(b"xx", b"x", 1))
    monkeypatch.setattr(codec, "decode", None)
    assert repr([*map(decoder.decode, frames)]) == repr(expected)
