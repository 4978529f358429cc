"""The four PlugRL messages, and the checks that each must pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from plugrl_async.errors import ProtocolError
from plugrl_async.protocol import frames
from plugrl_async.protocol.codec import brief

MASKED_SLOTS = "masked-slots"
REUSE = "reuse-feedback-obs"
STEP_INFO = "step-info"
ACTION_SPACE_HEADER = "PlugRL-Action-Space"
OBSERVATION_HEADER = "PlugRL-Observation-Structure"

STOP = "plugrl-server-stop"
RESYNC = "plugrl-server-resync"
FEEDBACK_TIMEOUT = "Feedback timeout"
INTERNAL_ERROR = "Internal server error."

_TO_BOOL = bytes([0] + 255 * [1])


@dataclass(frozen=True)
class Metadata:
    features: frozenset[str]
    lockstep: bool
    action_horizon: int | None
    description: str


@dataclass(frozen=True)
class Infer:
    env_indices: np.ndarray
    mask: np.ndarray
    reuse: np.ndarray
    obs: dict[str, Any]  # the rows that are not reused


@dataclass(frozen=True)
class Feedback:
    env_indices: np.ndarray
    mask: np.ndarray
    obs: dict[str, Any]
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    restarted: np.ndarray
    steps: np.ndarray | None


def read_features(data: Mapping[str, Any]) -> frozenset[str]:
    features = data.get("features")
    if not isinstance(features, list | None):
        raise ProtocolError(f"features must be a list, not {brief(features)}.")
    return frozenset(name for name in features or () if isinstance(name, str))


def read_metadata(message: Mapping[str, Any]) -> Metadata:
    expect_type(message, "metadata")
    data = read_map(message.get("data", {}), "metadata.data")
    features, horizon = read_features(data), data.get("action_horizon")
    if horizon is not None and not (isinstance(horizon, (int, np.integer)) and horizon >= 1):
        raise ProtocolError(f"metadata.action_horizon must be 1 or more, not {brief(horizon)}.")
    named = (
        f"{key} {brief(data[key])}" for key in ("server", "algorithm", "policy") if key in data
    )
    lockstep = data.get("lockstep")
    return Metadata(
        features=features,
        lockstep=isinstance(lockstep, (int, np.bool_)) and bool(lockstep),
        action_horizon=None if horizon is None else int(horizon),
        description=", ".join(named),
    )


def finite(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" or 0 not in np.isfinite(array).tobytes()


def unpack_frames(message: dict[str, Any], unpacker: frames.FrameUnpacker) -> dict[str, Any]:
    """Turn an infer or feedback with packed frames into the plain message."""
    if frames.KEY not in message:
        return message
    rows, shapes = unpacker.unpack(packed := message[frames.KEY]), packed.get("shapes")
    obs = read_map(message.get("data"), "data")
    images = read_map(read_map(obs.get("obs", obs), "The observation").get("images"), "images")
    names = [name for name, image in images.items() if image is None]
    if not (
        isinstance(shapes, list)
        and len(shapes) == len(names)
        and all(isinstance(shape, list) and len(shape) == 3 for shape in shapes)
        and all(type(n) is int and n > 0 for shape in shapes for n in shape)
    ):
        raise ProtocolError(f"{frames.KEY}.shapes must have [h, w, c] for each image that is nil.")
    images.update(zip(names, frames.split(rows, shapes)))
    return message


def read_infer(message: Mapping[str, Any]) -> Infer:
    expect_type(message, "infer")
    indices, mask = _rows(message)
    if not len(indices):
        raise ProtocolError("An infer needs at least one row.")
    reuse = _flags(message, "reuse", len(indices), False)
    obs = check_observation(message.get("data"), len(indices) - reuse.tobytes().count(1))
    return Infer(indices, mask, reuse, obs)


def read_feedback(message: Mapping[str, Any]) -> Feedback:
    expect_type(message, "feedback")
    indices, mask = _rows(message)
    count = len(indices)
    data = read_map(message.get("data"), "feedback.data")
    if data.keys() != {"obs", "rewards", "terminated", "truncated", "info"}:
        raise ProtocolError(
            "feedback.data needs exactly obs, rewards, terminated, truncated, info."
        )
    rewards = _column(data, "rewards", "f", count)
    if not (finite(rewards) or finite(rewards[mask])):
        raise ProtocolError("rewards holds NaN or infinity.")
    info = read_map(data["info"], "info")
    if "episode" in info:
        for key, kinds in (("r", "f"), ("l", "iu"), ("s", "b"), ("mask", "b")):
            if key in read_map(info["episode"], "info.episode"):
                _column(info["episode"], key, kinds, count)
    return Feedback(
        env_indices=indices,
        mask=mask,
        obs=check_observation(data["obs"], count),
        rewards=rewards,
        terminated=_column(data, "terminated", "b", count),
        truncated=_column(data, "truncated", "b", count),
        restarted=_flags(info, "restarted", count, False),
        steps=_column(info, "steps", "iu", count) if "steps" in info else None,
    )


def check_observation(value: Any, rows: int) -> dict[str, Any]:
    obs = read_map(value, "The observation")
    if obs.keys() != {"images", "states", "text"}:
        raise ProtocolError("An observation needs exactly images, states and text.")
    for group, rank, form in (("images", 4, "uint8 [n,h,w,c]"), ("states", 2, "numbers [n,d]")):
        for name, array in read_map(obs[group], group).items():
            if not (
                isinstance(name, str)
                and isinstance(array, np.ndarray)
                and (array.dtype == np.uint8 if rank == 4 else array.dtype.kind in "biuf")
                and array.ndim == rank
                and len(array) == rows
            ):
                raise ProtocolError(
                    f"{group}[{brief(name)}] must be {form} with n={rows}, not {brief(array)}."
                )
    text = obs["text"]
    if isinstance(text, list) and all(isinstance(t, str) and len(t) <= 4096 for t in text):
        text = np.array(text, str)
    if not (isinstance(text, np.ndarray) and text.dtype.kind == "U" and text.shape == (rows,)):
        raise ProtocolError(f"text must be {rows} strings, not {brief(text)}.")
    return {**obs, "text": text}


def expect_type(message: Mapping[str, Any], expected: str) -> None:
    kind = message.get("message_type")
    if not isinstance(kind, str) or kind != expected:
        raise ProtocolError(f"Expected a message of type {expected!r}, but got {brief(kind)}.")


def read_map(value: Any, name: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise ProtocolError(f"{name} must be a map, not {brief(value)}.")
    return value


def _column(fields: Mapping[str, Any], key: str, kinds: str, count: int | None) -> np.ndarray:
    value = fields.get(key)
    if not (
        isinstance(value, np.ndarray)
        and value.dtype.kind in kinds
        and value.ndim == 1
        and count in (None, len(value))
    ):
        kind = {"b": "bool", "f": "float"}.get(kinds, "int")
        size = "n" if count is None else count
        raise ProtocolError(f"{key} must be {kind} [{size}], not {brief(value)}.")
    return value


def _flags(fields: Mapping[str, Any], key: str, count: int, default: bool) -> np.ndarray:
    """Each is the byte 0 or 1, whatever bytes came."""
    raw = _column(fields, key, "b", count).tobytes() if key in fields else bytes([default]) * count
    return np.ndarray(count, bool, bytearray(raw).translate(_TO_BOOL))


def _rows(message: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    indices = _column(message, "env_indices", "iu", None)
    _column(message, "step_ids", "iu", len(indices))
    indices = indices.astype(np.int64)
    ordered = np.sort(indices)
    if len(indices) and (ordered[0] < 0 or 1 in (ordered[1:] == ordered[:-1]).tobytes()):
        raise ProtocolError("env_indices must be distinct and not negative.")
    return indices, _flags(message, "mask", len(indices), True)
