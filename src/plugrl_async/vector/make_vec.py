"""`make_vec`: the engine, from a Gymnasium id or a family's name."""

from inspect import signature
from typing import Any

import gymnasium
from gymnasium import VectorizeMode
from gymnasium.envs.registration import EnvSpec

from plugrl_async.envs import family_names
from plugrl_async.envs.building import Wrappers
from plugrl_async.vector.drop_in.make_vec_arguments import arguments_for_family, arguments_for_id
from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping
from plugrl_async.vector.options import OPTION_NAMES

_ENGINE_OPTIONS = {*signature(AsyncVectorEnvWithSkipping).parameters, *OPTION_NAMES} - {"options"}


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: VectorizeMode | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Wrappers | None = None,
    *,
    env_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> AsyncVectorEnvWithSkipping:
    """Make the engine, with the arguments of `gymnasium.make_vec`.

    Args:
        id: A Gymnasium id or spec, or the name of a family, such as "atari-v1".
        num_envs: How many envs to make.
        vectorization_mode: "vector_entry_point" uses the id's batched env. Others use single envs.
        vector_kwargs: For `AsyncVectorEnvWithSkipping`.
        wrappers: For each env. The first is innermost.
        env_kwargs: For each env. For a family, they are its `--env.*` options.
        options: Those that `AsyncVectorEnvWithSkipping` has, such as `skip`, go to it. The others
            go to the envs.

    Raises:
        ConfigError: An argument cannot work.
        EnvError: An env could not be built.
    """
    kwargs = {name: options.pop(name) for name in options.keys() - _ENGINE_OPTIONS}
    kwargs |= env_kwargs or {}
    given: dict[str, Any] = {"num_envs": num_envs, "vectorization_mode": vectorization_mode}
    given |= {"vector_kwargs": vector_kwargs, "wrappers": wrappers}
    if isinstance(id, str) and id not in gymnasium.registry and id in family_names():
        arguments = arguments_for_family(id, given, kwargs)
    else:
        arguments = arguments_for_id(id, given, kwargs)
    envs = AsyncVectorEnvWithSkipping(arguments.factories, **arguments.options | options)
    envs.spec = arguments.spec
    return envs
