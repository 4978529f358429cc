"""What a policy is asked, and how one that is given as code is loaded."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from plugrl_async._base.loading import load_callable
from plugrl_async.errors import ConfigError
from plugrl_async.server.agent import Agent


@dataclass(frozen=True)
class PolicyRequest:
    """Answer with [rows, ...] or [horizon, rows, ...] actions. Masked rows' are ignored."""

    obs: dict[str, Any]  # images, states and text
    mask: np.ndarray  # true for real rows
    env_ids: np.ndarray  # private to the connection
    connection: int
    horizon: int
    action_space: Any  # None if neither the client nor an option gave it


def load_code(name: str, keywords: dict[str, Any]) -> Any:
    """With `keywords`, a function gets them after the request, and a class or factory makes it."""
    found = load_callable(name)
    if isinstance(found, type) and issubclass(found, Agent):
        raise ConfigError(f"{name} is an Agent. Pass it as --agent, not --policy.")
    if not keywords:
        return found
    signature = inspect.signature(found)
    for arguments, use in (
        ((), lambda: found(**keywords)),
        ((None,), lambda: partial(found, **keywords)),
    ):
        try:
            signature.bind(*arguments, **keywords)
        except TypeError:
            continue
        return use()
    raise ConfigError(f"{name}{signature} cannot take the --policy-kwargs {keywords}.")


def load_agent(name: str, keywords: dict[str, Any]) -> Any:
    make = load_callable(name)
    try:
        inspect.signature(make).bind(**keywords)
    except TypeError as error:
        raise ConfigError(f"{name} cannot be made: {error}. See --agent-kwargs.") from None
    return make(**keywords)
