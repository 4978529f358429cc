"""The atari-v1 family."""

from dataclasses import dataclass
from typing import Any

from plugrl_async._base.loading import require
from plugrl_async.envs.family import Family, Spot, unknown


@dataclass(kw_only=True)
class Atari(Family):
    """Atari games with DeepMind's preprocessing: four 84x84 gray frames, an episode per life."""

    name: str = "BreakoutNoFrameskip-v4"
    """The game's Gymnasium id."""

    def check(self) -> None:
        require("atari", "ale_py", "cv2")
        self._settings()

    def _settings(self) -> dict[str, Any]:
        import ale_py  # noqa: F401  (registers the games)
        import gymnasium

        games = {n: s for n, s in gymnasium.registry.items() if "ale_py" in str(s.entry_point)}
        if self.name in games:
            return games[self.name].kwargs
        usual = [name for name in games if name.endswith("NoFrameskip-v4")]
        usual += [
            n for n in games if n.startswith("ALE/") and f"{n[4:-3]}NoFrameskip-v4" not in games
        ]
        raise unknown("Atari game", self.name, usual, ignoring=r"noframeskip|^ale/|-v\d+$")

    def make(self, spot: Spot) -> Any:
        from plugrl_async.envs.atari_env import AtariEnv

        settings = self._settings()
        sticky, limit = (
            settings["repeat_action_probability"],
            settings["max_num_frames_per_episode"],
        )
        return AtariEnv(settings["game"], sticky, limit, spot.render)

    def engine_options(self, num_envs: int) -> dict[str, Any]:
        return {"handover": False}  # the emulator holds the GIL, so a spare thread cannot pass it
