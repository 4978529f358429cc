"""D4RL's task names, on the maintained Gymnasium and Gymnasium-Robotics envs."""

from dataclasses import dataclass, field
from typing import Any

from plugrl_async._base.loading import require
from plugrl_async.envs.family import Family, Spot, unknown
from plugrl_async.envs.gym import make_gym


@dataclass(frozen=True)
class D4RLTask:
    env_id: str
    random_score: float  # both from D4RL's d4rl/infos.py
    expert_score: float
    kwargs: dict[str, Any] = field(default_factory=dict)


def _tasks() -> dict[str, D4RLTask]:
    tasks: dict[str, D4RLTask] = {}
    locomotion = {
        "halfcheetah": D4RLTask("HalfCheetah-v5", -280.178953, 12135.0),
        "hopper": D4RLTask("Hopper-v5", -20.272305, 3234.3),
        "walker2d": D4RLTask("Walker2d-v5", 1.629008, 4592.3),
        "ant": D4RLTask("Ant-v5", -325.6, 3879.7),
    }
    qualities = ("random", "medium", "expert", "medium-replay", "full-replay", "medium-expert")
    for name, task in locomotion.items():
        tasks |= {f"{name}-{quality}-v{v}": task for v in (2, 1, 0) for quality in qualities}
    hands = {
        "pen": (96.262799, 3076.8331017826877),
        "hammer": (-274.856578, 12794.134825156867),
        "relocate": (-6.425911, 4233.877797728884),
        "door": (-56.512833, 2880.5693087298737),
    }
    for name, scores in hands.items():
        limit = {"max_episode_steps": 100} if name == "pen" else {}
        task = D4RLTask(f"gymnasium_robotics:AdroitHand{name.title()}-v1", *scores, limit)
        tasks |= {f"{name}-{q}-v{v}": task for v in (1, 0) for q in ("human", "cloned", "expert")}
    mazes = {
        "umaze": ("UMaze", (23.85, 161.86), (68.537689, 193.66285642381482)),
        "medium": ("Medium", (13.13, 277.39), (44.264742, 297.4552547777125)),
        "large": ("Large", (6.7, 273.99), (30.569041, 303.4857382709002)),
    }
    for name, (maze, sparse, dense) in mazes.items():
        stay = {"continuing_task": True, "reset_target": False}
        point = f"gymnasium_robotics:PointMaze_{maze}"
        tasks[f"maze2d-{name}-v1"] = D4RLTask(f"{point}-v3", *sparse, stay)
        tasks[f"maze2d-{name}-dense-v1"] = D4RLTask(f"{point}Dense-v3", *dense, stay)
        ant = D4RLTask(
            f"gymnasium_robotics:AntMaze_{maze}-v4", 0.0, 1.0, {"continuing_task": False}
        )
        kinds = ("", "-diverse") if name == "umaze" else ("-play", "-diverse")
        tasks |= {f"antmaze-{name}{kind}-v{v}": ant for v in (2, 0) for kind in kinds}
    for name in ("complete", "partial", "mixed"):
        last = "bottom burner" if name == "mixed" else "slide cabinet"
        goals = {"tasks_to_complete": ["microwave", "kettle", "light switch", last]}
        tasks[f"kitchen-{name}-v0"] = D4RLTask(
            "gymnasium_robotics:FrankaKitchen-v1", 0.0, 4.0, goals
        )
    return tasks


TASKS = _tasks()


@dataclass(kw_only=True)
class D4RL(Family):
    """D4RL's tasks on MuJoCo 3, with normalised scores."""

    name: str = "hopper-medium-v2"
    """The D4RL name."""
    use_image: bool = False
    """Send a rendered frame as the image `env`."""

    def check(self) -> None:
        if self.name not in TASKS:
            raise unknown("D4RL task", self.name, TASKS)
        require("d4rl", "mujoco", *TASKS[self.name].env_id.split(":")[:-1])

    def make(self, spot: Spot) -> Any:
        from gymnasium import spaces

        from plugrl_async.envs.wrappers import GoalFree, WithFrame

        task = TASKS[self.name]
        env = make_gym(task.env_id, self.use_image or spot.render, **task.kwargs)
        if isinstance(env.observation_space, spaces.Dict):
            env = GoalFree(env, with_position=self.name.startswith("antmaze"))
        return WithFrame(env) if self.use_image else env

    def normalized_score(self, episode_return: float) -> float:
        task = TASKS[self.name]
        return 100 * (episode_return - task.random_score) / (task.expert_score - task.random_score)
