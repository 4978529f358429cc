"""The four PlugRL messages, and the checks that each must pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from plugrl_async.errors import ProtocolError
from plugrl_async.protocol import frames
from plugrl_async.protocol.codec import brief

MASKED_SLOTS = "masked-slots"
REUSE = "reuse-feedback-obs"
STEP_INFO = "step-info"
OVERLAP = "overlapping-infers"
NESTED_ACTIONS = "nested-actions"
RECEIPTS = "receipts"
TASKS = "tasks"  # also the key under which an infer names its rows' tasks
GAMES = "multi-agent"
AGENTS = "agents"  # the key under which an infer names its rows' agents
SB3 = "stable-baselines3"  # as a server's `policy_library`
ENV_INFO = "env_info"  # the key of the infos that a server has asked for
FEATURES_HEADER = "PlugRL-Features"  # those for which a server must know that the client has them
ACTION_SPACE_HEADER = "PlugRL-Action-Space"
OBSERVATION_HEADER = "PlugRL-Observation-Structure"

MAX_ENVS = 65_536
MAX_TEXT = 4096  # characters, of a text that is not in an array
MAX_NAME = 256  # characters, of a task or an agent
TOO_MANY_ENVS = f"One connection may use at most {MAX_ENVS} env indices."

STOP = "plugrl-server-stop"
PREEMPTED = "plugrl-server-preempted"
RESYNC = "plugrl-server-resync"
FEEDBACK_TIMEOUT = "Feedback timeout"
INTERNAL_ERROR = "Internal server error."

_NO_OBSERVATION = {"images": {}, "states": {}, "text": np.zeros(0, "U1")}
_MOST_REMEMBERED = 4096  # env indices of one message
_TO_BOOL = bytes([0] + 255 * [1])


@dataclass(frozen=True)
class ServerMetadata:
    features: frozenset[str]
    lockstep: bool
    action_horizon: int | None
    action_dim: int | None
    num_envs: int | None  # the slots of a lockstep server
    info_keys: tuple[str, ...]
    description: str
    has_sb3_model: bool = False
    policy: str | None = None  # its name


@dataclass(slots=True)
class Infer:
    env_indices: np.ndarray
    mask: np.ndarray
    reuse: np.ndarray
    obs: dict[str, Any]  # the rows that are not reused
    infos: dict[Any, Any] | None  # of the real rows, if the client sent any
    tasks: np.ndarray | None = None
    agents: np.ndarray | None = None


@dataclass(slots=True)
class Feedback:
    env_indices: np.ndarray
    mask: np.ndarray
    obs: dict[str, Any]
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    restarted: np.ndarray
    steps: np.ndarray | None
    infos: dict[Any, Any]  # the envs' own, for the real rows
    returns: np.ndarray | None  # of the episodes that have ended, if the client tells them
    lengths: np.ndarray | None = None

    def scored(self) -> np.ndarray:
        """A mask of the rows that end an episode whose return is told."""
        told = self.returns is not None and np.isfinite(self.returns)
        return (self.terminated | self.truncated) & self.mask & told

    def scores(self, keys: np.ndarray) -> dict[int, tuple[float, int]]:
        """The return and length of each such episode, under its row's key. 0 is no length."""
        if self.returns is None:
            return {}
        rows = self.scored().nonzero()[0]
        lengths = np.zeros_like(keys) if self.lengths is None else self.lengths
        totals = zip(self.returns[rows].tolist(), lengths[rows].tolist())
        return dict(zip(keys[rows].tolist(), totals))


def read_features(data: Mapping[str, Any]) -> frozenset[str]:
    features = data.get("features")
    if not isinstance(features, list | None):
        raise ProtocolError(f"features must be a list, not {brief(features)}.")
    return frozenset(name for name in features or () if isinstance(name, str))


def read_metadata(message: Mapping[str, Any]) -> ServerMetadata:
    expect_type(message, "metadata")
    data = read_map(message.get("data", {}), "metadata.data")
    features, horizon = read_features(data), data.get("action_horizon")
    if horizon is not None and not (isinstance(horizon, (int, np.integer)) and horizon >= 1):
        raise ProtocolError(f"metadata.action_horizon must be 1 or more, not {brief(horizon)}.")
    named = (
        f"{key} {brief(data[key])}" for key in ("server", "algorithm", "policy") if key in data
    )
    lockstep, keys = data.get("lockstep"), data.get("info_keys")
    keys = keys if isinstance(keys, list) else []
    return ServerMetadata(
        features=features,
        lockstep=isinstance(lockstep, (int, np.bool_)) and bool(lockstep),
        action_horizon=None if horizon is None else int(horizon),
        action_dim=_count(data.get("action_dim")),
        num_envs=_count(data.get("num_envs")),
        info_keys=tuple(key for key in keys if isinstance(key, str)),
        description=", ".join(named),
        has_sb3_model=isinstance(library := data.get("policy_library"), str) and library == SB3,
        policy=policy[:MAX_NAME] if isinstance(policy := data.get("policy"), str) else None,
    )


def _count(value: Any) -> int | None:
    return int(value) if isinstance(value, (int, np.integer)) and value > 0 else None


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
    infos = read_map(message[ENV_INFO], ENV_INFO) if ENV_INFO in message else None
    tasks = _names(message, TASKS, len(indices)) if TASKS in message else None
    agents = _names(message, AGENTS, len(indices)) if AGENTS in message else None
    return Infer(indices, mask, reuse, obs, infos, tasks, agents)


def _names(message: Mapping[str, Any], key: str, rows: int) -> np.ndarray:
    is_text = isinstance(names := message[key], np.ndarray) and names.dtype.kind == "U"
    if not (is_text and names.shape == (rows,) and names.itemsize <= 4 * MAX_NAME):
        raise ProtocolError(
            f"{key} must be {rows} strings of up to {MAX_NAME} characters, not {brief(names)}."
        )
    return names


def read_feedback(message: Mapping[str, Any], extended: bool = True) -> Feedback:
    """`extended`: the client knows our extensions. Else its `info` has its envs' own keys."""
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
    if info and _rows_in(info) != count:
        raise ProtocolError(
            f"info cannot be split over {count} envs. Send an array of as many rows."
        )
    extended = extended or "mask" in message
    ours = info if extended else {}
    returns = _returns(info["episode"], count, extended) if "episode" in info else None
    return Feedback(
        env_indices=indices,
        mask=mask,
        obs=check_observation(data["obs"], count),
        rewards=rewards,
        terminated=_flags(data, "terminated", count, False),
        truncated=_flags(data, "truncated", count, False),
        restarted=_flags(ours, "restarted", count, False),
        steps=_column(ours, "steps", "iu", count) if "steps" in ours else None,
        infos=read_map(message.get(ENV_INFO, {}), ENV_INFO) if extended else info,
        returns=returns,
        lengths=None if returns is None else info["episode"].get("l"),
    )


def _rows_in(info: dict[Any, Any]) -> int | None:
    """As PlugRL's servers count: by its first array, at most one map down."""
    for value in info.values():
        for part in value.values() if isinstance(value, dict) else [value]:
            if isinstance(part, np.ndarray):
                return len(part) if part.ndim else None
    return 1


def _returns(episode: Any, count: int, strict: bool) -> np.ndarray | None:
    """With NaN for the rows that do not count."""
    try:
        for key, kinds in (("r", "f"), ("l", "iu"), ("s", "b")):
            if key in read_map(episode, "info.episode"):
                _column(episode, key, kinds, count)
        counts = _flags(episode, "mask", count, True)
    except ProtocolError:
        if strict:
            raise
        return None  # the env has a key of that name
    return np.where(counts, episode["r"], np.nan) if "r" in episode else None


def check_observation(value: Any, rows: int) -> dict[str, Any]:
    obs = read_map(value, "The observation")
    if obs.keys() != {"images", "states", "text"}:
        raise ProtocolError("An observation needs exactly images, states and text.")
    if not rows:  # arrays without rows may have any dtype, and say nothing of the observation
        groups = (read_map(obs[group], group).values() for group in ("images", "states"))
        for array in chain(*groups, [] if isinstance(obs["text"], str) else [obs["text"]]):
            if not (
                array == [] if type(array) is list else getattr(array, "shape", ())[:1] == (0,)
            ):
                raise ProtocolError(f"The observation must have n=0 rows, not {brief(array)}.")
        return _NO_OBSERVATION
    for group, form in (("images", "uint8 [n,h,w,c]"), ("states", "numbers [n,...]")):
        for name, array in read_map(obs[group], group).items():
            fits = isinstance(name, str) and isinstance(array, np.ndarray)
            if fits and group == "images":
                fits = array.dtype == np.uint8 and array.ndim == 4
            elif fits:
                fits = array.dtype.kind in "biuf" and array.ndim > 0
            if not fits or len(array) != rows:
                raise ProtocolError(
                    f"{group}[{brief(name)}] must be {form} with n={rows}, not {brief(array)}."
                )
    return {**obs, "text": _texts(obs["text"], rows)}


def _texts(text: Any, rows: int) -> np.ndarray:
    if isinstance(text, str) and len(text) <= MAX_TEXT:  # one for all rows
        return np.broadcast_to(np.array(text, object if text.endswith("\0") else str), (rows,))
    is_list = isinstance(text, list) and all(type(t) is str and len(t) <= MAX_TEXT for t in text)
    if is_list:  # an array of strings would drop the NULs at their ends
        text = np.array(text, object if any(t.endswith("\0") for t in text) else str)
    is_array = isinstance(text, np.ndarray) and (is_list or text.dtype.kind == "U")
    if not is_array or text.shape != (rows,):
        raise ProtocolError(f"text must be {rows} strings, not {brief(text)}.")
    return text


def is_type(message: Mapping[str, Any], expected: str) -> bool:
    return isinstance(kind := message.get("message_type"), str) and kind == expected


def read_count(fields: Mapping[str, Any], key: str) -> int:
    if type(count := fields.get(key)) is not int or count < 0:
        raise ProtocolError(f"{key} must be a count, not {brief(count)}.")
    return count


def expect_type(message: Mapping[str, Any], expected: str) -> None:
    if not is_type(message, expected):
        kind = message.get("message_type")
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
    if key not in fields:
        return np.ndarray(count, bool, bytearray([default]) * count)
    raw = bytearray(_column(fields, key, "b", count).tobytes())
    return np.ndarray(count, bool, raw.translate(_TO_BOOL))


def _rows(message: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    indices = _column(message, "env_indices", "iu", None)
    _column(message, "step_ids", "iu", len(indices))
    if len(indices) > MAX_ENVS:
        raise ProtocolError(TOO_MANY_ENVS)
    indices = indices.astype(np.int64)
    is_small = len(indices) <= _MOST_REMEMBERED
    if not (_are_distinct if is_small else _are_distinct.__wrapped__)(indices.tobytes()):
        raise ProtocolError("env_indices must be distinct and not negative.")
    return indices, _flags(message, "mask", len(indices), True)


@lru_cache(maxsize=256)
def _are_distinct(indices: bytes) -> bool:
    """And not negative. A client names the same envs again and again."""
    numbers = np.frombuffer(indices, np.int64).tolist()
    return len({*numbers}) == len(numbers) and min(numbers, default=0) >= 0
