"""What a check has found, and the settings that follow from it."""

from dataclasses import dataclass
from typing import Any

_QUESTIONS = {
    "repeatable": "Repeats itself from a seed",
    "shares_worker": "Can share a worker",
    "hands_over": "Can be handed to another thread",
    "restores": "Restores exactly from a state",
}
_CAUSES = {
    "repeatable": "Draw all randomness from self.np_random, after super().reset(seed=seed).",
    "shares_worker": "It keeps state in its process: a global, np.random, or a simulator's world.",
    "hands_over": "It keeps state in its thread, as OpenGL and thread-local variables do.",
    "restores": "get_state(), and --resume in mid-episode, need that. See docs/snapshots.md.",
}


@dataclass(frozen=True)
class EnvReport:
    """What `check_env` has found. None means unknown, as for an env that never repeats itself.

    Attributes:
        repeatable: The same seed and actions give the same results.
        shares_worker: They are also the same beside another env in one process.
        hands_over: And also if the env changes threads between calls.
        restores: Another env goes on from its saved state with the same results.
        findings: Where each failed comparison first differed, by the name of its field.
    """

    repeatable: bool
    shares_worker: bool | None
    hands_over: bool | None
    findings: dict[str, str]  # what went wrong, by the name of the field that is false
    restores: bool | None = None

    def options(self, num_envs: int) -> dict[str, Any]:
        """The engine's arguments for a run of `num_envs` such envs. Unknown counts as false."""
        if not self.shares_worker:
            return {"num_workers": num_envs}  # then no env has a neighbour to hand over to
        return {} if self.hands_over else {"handover": False}

    def answers(self) -> str:
        lines = []
        for name, question in _QUESTIONS.items():
            answer = {True: "yes", False: "NO", None: "unknown"}[getattr(self, name)]
            lines.append(f"{question + ':':33}{answer}")
            if name in self.findings:
                lines += [f"  {self.findings[name]}", f"  {_CAUSES[name]}"]
        return "\n".join(lines)

    def __str__(self) -> str:
        advice = {
            "num_workers": "num_workers equal to the number of envs",
            "handover": "handover=False",
        }
        settings = [advice[name] for name in self.options(1)] or ["the default settings"]
        return f"{self.answers()}\nUse {settings[0]}."
