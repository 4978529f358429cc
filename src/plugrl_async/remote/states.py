"""Carry saved states between a host and its client, as plain data.

Each side opens only the pickles that its own workers or its own user gave it, and makes new ones
from the data that arrives. So nothing from the socket is unpickled.
"""

import pickle
from typing import Any

import lz4.block

from plugrl_async.errors import ConfigError
from plugrl_async.remote.wire import from_data, to_data
from plugrl_async.transitions.steps import Progress
from plugrl_async.vector.shared.env_state import EnvState, Kind, Refusal

PER_MESSAGE = 16  # an Atari game's takes a quarter of a megabyte
_ONLY = "remote envs carry only the states of the built-in families, and of Gymnasium's own envs"
NOT_CARRIED = Refusal(f"{_ONLY}. It has code of your own, so save it where it runs.")


def pack(answer: EnvState | Kind | Refusal) -> Any:
    """Raises `ConfigError` for a state that is not plain data."""

    def refuse(value: Any) -> None:
        raise ConfigError(f"{_ONLY}, but this state holds a {type(value).__name__}.")

    if not isinstance(answer, EnvState):
        return to_data({type(answer).__name__: answer[0]})
    try:
        content = pickle.loads(lz4.block.decompress(answer.data))
    except LookupError:  # it refers to the layers of an env
        raise ConfigError(f"{_ONLY}.") from None
    fields = answer.kind, content, answer.has_ended, tuple(answer.progress)
    return to_data({"EnvState": fields}, refuse)


def unpack(data: Any) -> EnvState | Kind | Refusal:
    ((name, value),) = from_data(data).items()
    if name != "EnvState":
        return Kind(str(value), True) if name == "Kind" else Refusal(str(value))
    kind, content, has_ended, (episode_return, length, earlier_length) = value
    if not 0 <= min(length, earlier_length) <= max(length, earlier_length) < 2**62:
        raise ValueError("an episode cannot have such a length")
    progress = Progress(float(episode_return), int(length), int(earlier_length))
    pickled = lz4.block.compress(pickle.dumps(content, 4))
    return EnvState(str(kind), pickled, bool(has_ended), progress)
