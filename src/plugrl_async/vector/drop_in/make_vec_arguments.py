"""From the arguments of `make_vec` to those of the engine."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from plugrl_async._base.limits import check_fits
from plugrl_async._base.rendering import render_headless_if_needed
from plugrl_async.envs import Spot, configure_family
from plugrl_async.envs.building import Wrappers, family_factory, wrap
from plugrl_async.envs.family import refuse_games, suited_engine_options
from plugrl_async.envs.gym import find_spec
from plugrl_async.errors import ConfigError
from plugrl_async.vector.drop_in.exceptions import also
from plugrl_async.vector.options import check_choice, check_counts

_BATCHED = "vector_entry_point"


@dataclass
class EngineArguments:
    factories: list[Callable[[], Any]]
    options: dict[str, Any]
    spec: EnvSpec | None = None


def arguments_for_family(
    name: str, given: dict[str, Any], kwargs: dict[str, Any]
) -> EngineArguments:
    """`given` has the arguments that say how to vectorise, and `kwargs` those of the env."""
    count, _, options, wrappers = _checked(given, "sync", "async")
    family = configure_family(name, kwargs)
    refuse_games(family, "make_vec")
    family.check_env_count(count)
    factories: list[Any] = [
        family_factory(family, Spot(i, count, i), family.max_episode_steps, None, wrappers)
        for i in range(count)
    ]
    suited = suited_engine_options(family, count, bool(wrappers))
    return EngineArguments(factories, suited | options)


def arguments_for_id(
    id: str | EnvSpec, given: dict[str, Any], kwargs: dict[str, Any]
) -> EngineArguments:
    spec = _spec_of(id)
    if spec is not None:  # a vector env's spec says how it was vectorised
        given = {name: spec.kwargs.get(name, value) for name, value in given.items()}
        own = {name: value for name, value in spec.kwargs.items() if name not in given}
        if len(own) < len(spec.kwargs):
            id, kwargs = replace(spec, kwargs={}), own | kwargs  # some may be for `make` itself
    count, mode, options, wrappers = _checked(given, "sync", "async", _BATCHED)
    if mode == _BATCHED or (mode is None and spec is not None and spec.entry_point is None):
        mode = _BATCHED
        factories: list[Any] = [
            partial(gymnasium.make_vec, id, count, mode, {}, wrappers, **kwargs)
        ]
    else:
        factories = [partial(_make, id, wrappers, kwargs)] * count
    if spec is not None:
        said = {"num_envs": count != 1 and count, "vectorization_mode": mode or "async"}
        said |= {"vector_kwargs": options, "wrappers": given["wrappers"]}
        spec = replace(spec, kwargs=own | kwargs | {k: v for k, v in said.items() if v})
    return EngineArguments(factories, options, spec)


def _spec_of(id: Any) -> EnvSpec | None:
    if isinstance(id, EnvSpec):
        return id
    if not isinstance(id, str):
        error = ConfigError(f"id must be a string or an EnvSpec, not {id!r}.")
        raise also(error, gymnasium.error.Error)
    try:
        return find_spec(id)
    except ConfigError:
        # The id may be registered only once a worker imports its module. If not, Gymnasium reports
        # that there.
        return None


def _checked(
    given: dict[str, Any], *modes: str
) -> tuple[int, str | None, dict[str, Any], Wrappers]:
    mode = getattr(given["vectorization_mode"], "value", given["vectorization_mode"])
    check_choice("vectorization_mode", mode, None, *modes)
    check_counts(num_envs=given["num_envs"])
    if mode != _BATCHED:
        check_fits(given["num_envs"])
    return (
        given["num_envs"],
        mode,
        dict(given["vector_kwargs"] or {}),
        tuple(given["wrappers"] or ()),
    )


def _make(id: str | EnvSpec, wrappers: Wrappers, kwargs: dict[str, Any]) -> Any:
    # Before the env is built, because a wrapper may render at once.
    render_headless_if_needed(
        kwargs.get("render_mode", getattr(id, "kwargs", {}).get("render_mode"))
    )
    return wrap(gymnasium.make(id, **kwargs), wrappers)
