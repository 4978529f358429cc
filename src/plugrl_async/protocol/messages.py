"""The four PlugRL messages, and the checks that each must pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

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
    _expect_type(message, "metadata")
    data = _map(message.get("data", {}), "metadata.data")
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


def read_action(
    message: Mapping[str, Any], env_indices: np.ndarray, real: np.ndarray, space: Any
) -> np.ndarray:
    """The actions for the real rows, as [horizon, rows, ...] in the space's dtype."""
    _expect_type(message, "action")
    data = _map(message.get("data"), "action.data")
    if "env_ids" in data:
        _check_echo(data["env_ids"], env_indices)
    action, shape = data.get("action"), tuple(space.shape)
    if not isinstance(action, np.ndarray) or action.dtype.kind not in "biuf":
        raise ProtocolError(f"action must be an array of numbers, not {brief(action)}.")
    if not shape and action.ndim == 3 and action.shape[2] == 1:
        action = action[:, :, 0]  # a discrete action with action_dim 1
    if action.shape[1:] != (len(env_indices), *shape) or not len(action):
        raise ProtocolError(
            f"action has shape {list(action.shape)}, but {len(env_indices)} rows of {space} need "
            f"{['horizon', len(env_indices), *shape]}. Check the policy's action size."
        )
    if 0 in real.tobytes():
        action = action.compress(real, 1)
    return check_actions(action, space)


def _check_echo(ids: Any, env_indices: np.ndarray) -> None:
    if isinstance(ids, np.ndarray) and ids.ndim == 1:
        if ids.dtype is env_indices.dtype and ids.tobytes() == env_indices.tobytes():
            return
        ids = ids.tolist()
    flat = isinstance(ids, list) and all(isinstance(i, (int, np.integer)) for i in ids)
    if not flat or ids != env_indices.tolist():
        raise ProtocolError(
            f"The action's env_ids ({ids[:8] if flat else brief(ids)}) are not the "
            f"{len(env_indices)} env_indices of the infer ({env_indices[:8].tolist()})."
        )


def check_actions(action: np.ndarray, space: Any) -> np.ndarray:
    """Cast to the space's dtype. Values outside a Box pass: PlugRL never clips."""
    cast, finite = action, _finite(action)
    if action.dtype != space.dtype:
        with np.errstate(all="ignore"):
            cast = action.astype(space.dtype)
        finite = finite and _finite(cast)
    if not finite:
        raise ProtocolError("action holds NaN or infinity. The policy may have diverged.")
    if not isinstance(space, spaces.Box):
        low = getattr(space, "start", 0)
        count = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        high = low + (space.n if count is None else count)
        if (outside := (cast != action) | (cast < low) | (cast >= high)).any():
            raise ProtocolError(
                f"The action {action[outside][0]} is outside {space}. Check that the policy was "
                "made for this env."
            )
    return cast


def _finite(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" or 0 not in np.isfinite(array).tobytes()


def unpack_frames(message: dict[str, Any], unpacker: frames.FrameUnpacker) -> dict[str, Any]:
    """Turn an infer or feedback with packed frames into the plain message."""
    if frames.KEY not in message:
        return message
    rows, shapes = unpacker.unpack(packed := message[frames.KEY]), packed.get("shapes")
    obs = _map(message.get("data"), "data")
    images = _map(_map(obs.get("obs", obs), "The observation").get("images"), "images")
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
    _expect_type(message, "infer")
    indices, mask = _rows(message)
    if not len(indices):
        raise ProtocolError("An infer needs at least one row.")
    reuse = _flags(message, "reuse", len(indices), False)
    obs = check_observation(message.get("data"), len(indices) - reuse.tobytes().count(1))
    return Infer(indices, mask, reuse, obs)


def read_feedback(message: Mapping[str, Any]) -> Feedback:
    _expect_type(message, "feedback")
    indices, mask = _rows(message)
    count = len(indices)
    data = _map(message.get("data"), "feedback.data")
    if data.keys() != {"obs", "rewards", "terminated", "truncated", "info"}:
        raise ProtocolError(
            "feedback.data needs exactly obs, rewards, terminated, truncated, info."
        )
    rewards = _column(data, "rewards", "f", count)
    if not (_finite(rewards) or _finite(rewards[mask])):
        raise ProtocolError("rewards holds NaN or infinity.")
    info = _map(data["info"], "info")
    if "episode" in info:
        for key, kinds in (("r", "f"), ("l", "iu"), ("s", "b"), ("mask", "b")):
            if key in _map(info["episode"], "info.episode"):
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
    obs = _map(value, "The observation")
    if obs.keys() != {"images", "states", "text"}:
        raise ProtocolError("An observation needs exactly images, states and text.")
    for group, rank, form in (("images", 4, "uint8 [n,h,w,c]"), ("states", 2, "numbers [n,d]")):
        for name, array in _map(obs[group], group).items():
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


def _expect_type(message: Mapping[str, Any], expected: str) -> None:
    kind = message.get("message_type")
    if not isinstance(kind, str) or kind != expected:
        raise ProtocolError(f"Expected a message of type {expected!r}, but got {brief(kind)}.")


def _map(value: Any, name: str) -> dict[Any, Any]:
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
