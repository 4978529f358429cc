"""The atari-v1 family."""

from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from plugrl_async._base.loading import require
from plugrl_async.envs.atari.protocols import PRESETS, Cartridge, Protocol
from plugrl_async.envs.atari.scores import SUITES, human_normalized
from plugrl_async.envs.family import Family, Spot, unknown
from plugrl_async.errors import ConfigError

_RANGES = {
    "sticky_actions": (0, 1),
    "noop_max": (0, 1000),
    "frame_skip": (1, 1000),
    "screen_size": (8, 512),
    "frame_stack": (1, 16),  # the most that travel as images
    "max_frames": (0, 2**31 - 1),
    "mode": (0, 2**31 - 1),
    "difficulty": (0, 2**31 - 1),
}


class Game(NamedTuple):
    label: str
    cartridge: Cartridge
    sticky_actions: float = 0.0
    full_action_space: bool = False
    max_frames: int = Protocol.max_frames


@dataclass(kw_only=True)
class Atari(Family):
    """Atari games, as stacks of gray frames. A setting that is left out follows the protocol."""

    name: str | list[str] = "BreakoutNoFrameskip-v4"
    """A game's Gymnasium id, several of them, atari-5 or atari-57. Envs take the games in turn."""
    protocol: Literal["plugrl", "sb3", "gymnasium", "machado"] | None = None
    """Whose preprocessing to follow. Default: sb3 for a saved SB3 model, and else plugrl."""
    mode: int | None = None
    """The game's variation, as ALE numbers them. Default: the id's."""
    difficulty: int | None = None
    """The console's difficulty switches, as ALE numbers them. Default: the id's."""
    episodic_life: bool | None = None
    """A lost life ends the episode, and the next one goes on with the game."""
    clip_rewards: bool | None = None
    """Give a reward's sign. Scores stay unclipped."""
    sticky_actions: float | None = None
    """The chance that a frame repeats the last action. Only machado overrules the id's own."""
    full_action_space: bool | None = None
    """All 18 actions, instead of the game's own. Several games always have all."""
    noop_max: int | None = None
    """A game starts with 1 to this many frames of no action."""
    fire_reset: bool | None = None
    """Press FIRE at each reset, in games that have it."""
    frame_skip: int | None = None
    """Frames in a step. The picture is the max of the last two."""
    screen_size: int | None = None
    """The side of a frame, in pixels."""
    frame_stack: int | None = None
    """Frames in an observation."""
    stack_padding: Literal["reset", "zero"] | None = None
    """What fills the stack at a reset: the first frame, or black."""
    max_frames: int | None = None
    """Truncate a game after this many frames. 0 for no limit."""

    def check(self) -> None:
        require("atari", "ale_py", "cv2")
        self._leaves_protocol_open = self.protocol is None
        self.protocol = self.protocol or "plugrl"
        if self.protocol not in PRESETS:
            raise unknown("Atari protocol", str(self.protocol), PRESETS)
        if self.stack_padding not in (None, "reset", "zero"):
            raise ConfigError(f"--env.stack-padding is reset or zero, not {self.stack_padding!r}.")
        for name, value in (self._changes() | self._switches()).items():
            flag = f"--env.{name.replace('_', '-')}"
            if name in _RANGES:
                (low, high), kind = _RANGES[name], Real if name == "sticky_actions" else Integral
                if not (isinstance(value, kind) and low <= float(value) <= high):
                    what = "a chance" if kind is Real else "a whole number"
                    raise ConfigError(f"{flag} is {what} from {low} to {high:,}, not {value!r}.")
            elif name != "stack_padding" and value not in (True, False):
                raise ConfigError(f"{flag} is true or false, not {value!r}.")
        if len(self._games()) > 1 and self.full_action_space is False:
            raise ConfigError(
                "The envs of a run share one action space, so several games need all 18 actions. "
                "Leave --env.full-action-space out, or give each game a run."
            )

        for game in self._games():
            if game.cartridge != Cartridge(game.cartridge.rom):  # only its ROM knows its modes
                from plugrl_async.envs.atari.emulator import load, make_emulator

                load(make_emulator(0.0, 0), game.cartridge)

    def _suit_sb3_model(self) -> str | None:
        if not getattr(self, "_leaves_protocol_open", False):
            return None
        self.protocol = "sb3"
        return "--env.protocol sb3"

    def check_env_count(self, count: int) -> None:
        if count < (games := len(self._games())):
            raise ConfigError(
                f"{games} games need at least {games} envs, and in an evaluation as many "
                f"episodes, not {count}. Raise --num-envs or --num-episodes."
            )

    def _changes(self) -> dict[str, Any]:
        given = {option.name: getattr(self, option.name, None) for option in fields(Protocol)}
        return {name: value for name, value in given.items() if value is not None}

    def _switches(self) -> dict[str, Any]:
        given = {"mode": self.mode, "difficulty": self.difficulty}
        return {name: value for name, value in given.items() if value is not None}

    def _games(self) -> tuple[Game, ...]:
        names = self.name if isinstance(self.name, (list, tuple)) else [self.name]
        games, switches = _find_games(",".join(map(str, names))), self._switches()
        return tuple(game._replace(cartridge=game.cartridge._replace(**switches)) for game in games)

    def _game(self, spot: Spot) -> Game:
        games = self._games()
        return games[spot.index % len(games)]

    def make(self, spot: Spot) -> Any:
        from plugrl_async.envs.atari.env import AtariEnv

        game, preset = self._game(spot), PRESETS[self.protocol or "plugrl"]
        # An option overrules the protocol, and where that has no wish of its own, the id decides.
        from_id = {
            name: getattr(game, name)
            for name in ("sticky_actions", "full_action_space", "max_frames")
            if getattr(preset, name) == getattr(Protocol, name)
        }
        protocol = replace(preset, **from_id | self._changes())
        if (games := len(self._games())) > 1:
            protocol = replace(protocol, full_action_space=True)
        return AtariEnv(game.cartridge, protocol, spot.render, spot.total // games)

    def wire_text(self) -> str:
        return self.wire_text_of(Spot())

    def wire_text_of(self, spot: Spot) -> str:
        return self._game(spot).label

    def normalized_task_score(self, task: str, episode_return: float) -> float | None:
        rom = next(game.cartridge.rom for game in self._games() if game.label == task)
        return human_normalized(rom, episode_return)

    def engine_options(self, num_envs: int) -> dict[str, Any]:
        return {"handover": False}  # the emulator holds the GIL, so a spare thread cannot pass it


def _find_games(names: str) -> tuple[Game, ...]:
    import ale_py  # noqa: F401  (registers the games)
    from gymnasium import registry

    def is_game(name: str) -> bool:
        return name in registry and "ale_py" in str(registry[name].entry_point)

    games: list[Game] = []
    for name in names.replace(",", " ").split() or [""]:
        if suite := SUITES.get(name.lower().replace("-", "").replace("atari", "atari-")):
            games += [Game(rom.title().replace("_", ""), Cartridge(rom)) for rom in suite]
        elif is_game(name):
            games.append(_game_of(registry[name]))
        else:
            ids = [n for n in registry if is_game(n)]
            usual = [n for n in ids if n.endswith("NoFrameskip-v4")]
            usual += [n for n in ids if n[:4] == "ALE/" and f"{n[4:-3]}NoFrameskip-v4" not in ids]
            raise unknown("Atari game", name, [*usual, *SUITES], r"noframeskip|^ale/|-v\d+$")
    return tuple(dict.fromkeys(games))


def _game_of(spec: Any) -> Game:
    """What ALE's own env would play. Where the id is silent, that env's defaults hold."""
    setting = spec.kwargs.get
    others = setting("continuous") or setting("sound_obs") or setting("obs_type") == "ram"
    if others or spec.additional_wrappers:
        raise ConfigError(
            f"{spec.id} has other actions, observations or wrappers than atari-v1 can give. Use "
            f"gym-v1 --env.name {spec.id}."
        )
    limits = [setting("max_num_frames_per_episode")]
    if spec.max_episode_steps:
        frames = setting("frameskip", 4)
        limits.append(spec.max_episode_steps * (frames if isinstance(frames, int) else frames[0]))
    return Game(
        spec.id,
        Cartridge(spec.kwargs["game"], setting("mode"), setting("difficulty")),
        setting("repeat_action_probability", 0.25),
        bool(setting("full_action_space")),
        min(filter(None, limits), default=0),
    )
