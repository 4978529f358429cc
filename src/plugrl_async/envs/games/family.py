"""The pettingzoo-v1 family."""

import pkgutil
import re
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

from plugrl_async._base.flags import read_keywords
from plugrl_async._base.loading import load_callable, require, search_here
from plugrl_async.envs.family import Family, Spot, load_wrappers, unknown
from plugrl_async.errors import ConfigError

_ROUTES = {"auto": ("parallel_env", "env"), "parallel": ("parallel_env",), "aec": ("env",)}


def without_number(agent: Hashable) -> str:
    """Such as "adversary" for "adversary_0". An agent that is only a number is an "agent"."""
    return re.sub(r"[-_ ]?\d+$", "", str(agent)) or "agent"


_POLICY_RULES: dict[str, Any] = {"spaces": None, "name": without_number, "agent": str}


@dataclass(kw_only=True)
class PettingZoo(Family):
    """PettingZoo games, parallel or turn-based. --num-envs and the limits count games."""

    name: str = ""
    """The game's module, such as mpe2.simple_tag_v3 or pettingzoo.classic.chess_v6."""
    factory: str | None = None
    """module:callable or file.py:callable that returns a PettingZoo env."""
    kwargs: tuple[str, ...] = ()
    """Arguments for the game: words such as max_cycles=50, or a JSON object."""
    api: Literal["auto", "parallel", "aec"] = "auto"
    """Which form of a named game is played. auto: the parallel one, if there is one."""
    policy_of: str = "spaces"
    """Who shares a policy: equal spaces, an equal name, each agent alone, or module:callable."""
    states: bool = False
    """Put the game's state() into each agent's info, as `state`."""
    wrappers: tuple[str, ...] = ()
    """PettingZoo wrappers, as module:callable or 'module:callable(key=value)'."""

    _has_several_agents = True
    _mends_actions = False

    def check(self) -> None:
        require("pettingzoo", "pettingzoo")
        if bool(self.name) == bool(self.factory):
            raise ConfigError(
                "pettingzoo-v1 needs either --env.name, such as mpe2.simple_tag_v3, or "
                "--env.factory module:callable."
            )
        read_keywords(self.kwargs, "--env.kwargs")
        self.policy_rule()
        self._code_by_name()

    def policy_rule(self) -> Callable[[Hashable], Hashable] | None:
        if self.policy_of in _POLICY_RULES:
            return _POLICY_RULES[self.policy_of]
        if ":" not in self.policy_of:
            raise ConfigError(
                f"--env.policy-of is spaces, name, agent or module:callable, not "
                f"{self.policy_of!r}."
            )
        rule = load_callable(self.policy_of)
        return lambda agent: None if (policy := rule(agent)) is None else str(policy)

    def wire_text(self) -> str:
        return self.name or self.factory or ""

    def make(self, spot: Spot) -> Any:
        from plugrl_async.envs.building import wrap
        from plugrl_async.envs.games.game import make_game

        maker, *wrappers = self._code_by_name()
        keywords = read_keywords(self.kwargs, "--env.kwargs")
        if spot.render:
            keywords["render_mode"] = "rgb_array"
        game = make_game(lambda: wrap(maker(**keywords), wrappers), self.states)
        game.mends_actions = self._mends_actions
        return game

    def _expect_random_actions(self) -> None:
        self._mends_actions = True

    def _code_by_name(self) -> list[Callable[..., Any]]:
        maker = load_callable(self.factory) if self.factory else self._named_maker()
        return [maker, *load_wrappers(self.wrappers)]

    def _named_maker(self) -> Callable[..., Any]:
        module = _import_game(self.name)
        for route in _ROUTES[self.api]:
            if callable(maker := getattr(module, route, None)):
                return maker
        raise ConfigError(
            f"{self.name} has no {' or '.join(_ROUTES[self.api])}(). Name a game's module, such as "
            "mpe2.simple_tag_v3, and leave --env.api out."
        )


def _import_game(name: str) -> Any:
    search_here()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of names that are no registry's
            return import_module(name)
    except (ImportError, ValueError, TypeError) as error:
        package = name.rpartition(".")[0]
        if package and getattr(error, "name", None) == name:
            modules = pkgutil.iter_modules(getattr(import_module(package), "__path__", []))
            if games := [f"{package}.{x.name}" for x in modules if re.search(r"_v\d+$", x.name)]:
                raise unknown("installed game", name, games, re.escape(package)) from None
        raise ConfigError(
            f"The game {name!r} cannot be imported: {error}. Name its whole module, such as "
            "pettingzoo.classic.chess_v6, and install what it needs, such as pettingzoo[classic]."
        ) from None
