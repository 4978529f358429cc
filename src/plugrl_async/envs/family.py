"""What every family provides."""

import ast
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from plugrl_async._base.loading import load_callable
from plugrl_async.errors import ConfigError


@dataclass(frozen=True)
class Spot:
    """Where one env stands among all the envs of a run.

    Attributes:
        index: Its number in the whole run.
        total: The number of envs in the whole run.
        local_index: Its number among the envs of its own process.
        process_id: That process's number. It is None without `--runner.pass-proc-id`.
        num_processes: How many there are, under the same condition.
        render: The env should be able to `render()` an RGB array.
    """

    index: int = 0
    total: int = 1
    local_index: int = 0
    process_id: int | None = None
    num_processes: int | None = None
    render: bool = False


@dataclass(kw_only=True)
class Family:
    """Subclass this as a dataclass. Its fields become the `--env.*` options."""

    max_episode_steps: int | None = None
    """Truncate episodes after this many steps, in place of the env's own limit."""
    wrappers: tuple[str, ...] = ()
    """Each is module:callable, or 'module:callable(key=value)'. The first is innermost."""

    _has_several_agents = False

    def check(self) -> None:
        """Raise `ConfigError` for options that cannot work. It runs once, before any worker."""

    def check_env_count(self, count: int) -> None:
        """Raise `ConfigError` if a whole run of this many envs cannot work."""

    def make(self, spot: Spot) -> Any:
        """Build the env for `spot`, in a worker. Anything with an env's methods and spaces does."""
        raise NotImplementedError

    def wire_text(self) -> str:
        """The `text` of every row, unless the observation has a Text leaf."""
        return getattr(self, "name", "")

    def wire_text_of(self, spot: Spot) -> str:
        """The same for one env, in a family whose envs have different tasks."""
        return self.wire_text()

    def task(self, spot: Spot) -> str:
        """The label under which this env's episodes are reported."""
        return self.wire_text_of(spot)

    def normalized_score(self, episode_return: float) -> float | None:
        """A return on the family's own scale, or None if it has none."""
        return None

    def normalized_task_score(self, task: str, episode_return: float) -> float | None:
        """The same, where the scale depends on the task."""
        return self.normalized_score(episode_return)

    def engine_options(self, num_envs: int) -> dict[str, Any]:
        """Engine arguments that suit this family, where the user gave none."""
        return {}

    def _suit_sb3_model(self) -> str | None:
        """Change what the user has left open, for a model that SB3 trained. Returns the flags."""
        return None

    def _expect_random_actions(self) -> None:
        """The envs will get samples of their action space, whatever their action masks say."""

    def _code_by_name(self) -> list[Callable[..., Any]]:
        """What the options name and `make` loads, for the rule on sharing a process to read."""
        return wrappers_of(self)


def wrappers_of(family: Family) -> list[Callable[[Any], Any]]:
    """What `wrappers` names. Empty for a family that has an option of its own by that name."""
    if family.__dataclass_fields__["wrappers"] is not Family.__dataclass_fields__["wrappers"]:
        return []
    return load_wrappers(family.wrappers)


def load_wrappers(given: Any) -> list[Callable[[Any], Any]]:
    given = [given] if isinstance(given, str) else given
    return [wrapper if callable(wrapper) else _load_wrapper(wrapper) for wrapper in given]


def refuse_games(family: Family, where: str) -> None:
    if family._has_several_agents:
        raise ConfigError(
            f"{where} needs envs with one agent. Games run under plugrl_async.multiagent."
            "MultiAgentStream, and in the commands that collect, eval, check and bench."
        )


def _load_wrapper(text: str) -> Callable[[Any], Any]:
    if not (found := re.fullmatch(r"(.+?:[\w.]+)(\(.*\))", text, re.S)):
        return load_callable(text)
    try:
        call: Any = ast.parse(f"f{found[2]}", mode="eval").body
        arguments = [*map(ast.literal_eval, call.args)]
        keywords = {word.arg: ast.literal_eval(word.value) for word in call.keywords}
    except (SyntaxError, ValueError, AttributeError):
        raise ConfigError(f"The arguments of the wrapper {text!r} must be plain values.") from None
    wrapper = load_callable(found[1])
    return lambda env: wrapper(env, *arguments, **keywords)


def unknown(what: str, name: str, known: Iterable[str], ignoring: str = "^$") -> ConfigError:
    """An error that suggests near names. What matches `ignoring` does not make a name near."""
    by_lower = {re.sub(ignoring, "", option.lower()): option for option in known}
    near = get_close_matches(re.sub(ignoring, "", name.lower()), by_lower, 3, 0.5)
    options = ", ".join(by_lower[key] for key in near or list(by_lower)[:8])
    return ConfigError(
        f"There is no {what} {name!r}. {'Did you mean' if near else 'Try'}: {options}"
    )


def tame_mujoco_warnings() -> None:
    """Print each once. MuJoCo would also append them all to a file in the current folder."""
    import mujoco

    if mujoco.get_mju_user_warning() is None:
        seen: set[str] = set()

        def warn(text: str) -> None:
            if text[:60] not in seen and "deprecated" not in text:
                seen.add(text[:60])
                print(f"MuJoCo: {text}", file=sys.stderr)

        mujoco.set_mju_user_warning(warn)


def suited_engine_options(family: Family, num_envs: int, wrapped: bool = False) -> dict[str, Any]:
    """The family's choice of engine options. `wrapped`: it gets wrappers beyond its own option."""
    suited = dict(family.engine_options(num_envs))
    if wrapped or wrappers_of(family):
        suited.pop("handover", None)  # a wrapper may wait where the env never does
    return suited
