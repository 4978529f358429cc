"""The mujoco-v1 family."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Any

from plugrl_async._base.flags import flag_of
from plugrl_async._base.rendering import render_headless
from plugrl_async.envs.family import Spot
from plugrl_async.envs.gym import Classic, find_spec, make_gym
from plugrl_async.envs.mujoco.ranges import read_ranges
from plugrl_async.errors import ConfigError

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

Range = tuple[float, float]


@dataclass(kw_only=True)
class TaskArguments:
    """The keyword arguments of Gymnasium's tasks. Each takes some, and has its own defaults."""

    xml_file: str | None = None
    """The model. A path starts with ./, / or ~, and a bare name is one of Gymnasium's."""
    frame_skip: int | None = None
    """Steps of the simulation in one step of the env."""
    reset_noise_scale: float | None = None
    """How far a reset moves the start at random."""
    terminate_when_unhealthy: bool | None = None
    """End an episode when the robot is outside its healthy ranges."""
    healthy_reward: float | None = None
    """The reward for each step inside those ranges."""
    healthy_z_range: Range | None = None
    """The torso's healthy heights."""
    healthy_angle_range: Range | None = None
    """The torso's healthy angles."""
    healthy_state_range: Range | None = None
    """The healthy values of the rest of the state."""
    main_body: int | str | None = None
    """The body whose movement is rewarded, by its number or name."""
    forward_reward_weight: float | None = None
    """Scales the reward for moving forward."""
    ctrl_cost_weight: float | None = None
    """Scales the cost of large actions."""
    contact_cost_weight: float | None = None
    """Scales the cost of contact forces."""
    contact_cost_range: Range | None = None
    """Bounds that cost."""
    contact_force_range: Range | None = None
    """Bounds the contact forces that are counted."""
    use_contact_forces: bool | None = None
    """Ant-v4: observe contact forces, and pay for them."""
    uph_cost_weight: float | None = None
    """HumanoidStandup: scales the reward for rising."""
    impact_cost_weight: float | None = None
    """HumanoidStandup: scales the cost of impacts."""
    impact_cost_range: Range | None = None
    """Bounds that cost."""
    reward_near_weight: float | None = None
    """Pusher: scales the reward for being near the object."""
    reward_dist_weight: float | None = None
    """Pusher and Reacher: scales the reward for being near the goal."""
    reward_control_weight: float | None = None
    """Pusher and Reacher: scales the cost of large actions."""
    exclude_current_positions_from_observation: bool | None = None
    """Leave out where on the ground the robot is."""
    include_cinert_in_observation: bool | None = None
    """Observe the bodies' masses and inertias."""
    include_cvel_in_observation: bool | None = None
    """Observe the bodies' velocities."""
    include_qfrc_actuator_in_observation: bool | None = None
    """Observe the actuators' forces."""
    include_cfrc_ext_in_observation: bool | None = None
    """Observe the external forces on the bodies."""


@dataclass(kw_only=True)
class _Choice(Classic):
    """A class of its own, so that --help lists these options before the tasks' arguments."""

    name: str = "HalfCheetah-v5"
    """The Gymnasium id."""
    randomize: tuple[str, ...] = ()
    """Scale fields of the model for each env and episode: words such as body_mass=0.8:1.2."""


@dataclass(kw_only=True)
class MuJoCo(TaskArguments, _Choice):
    """Gymnasium's MuJoCo tasks, with float32 observations."""

    def check(self) -> None:
        read_ranges(self.randomize)
        self._move_arguments_to_kwargs()
        super().check()

    def _given_directly(self) -> dict[str, Any]:
        given = {option.name: getattr(self, option.name) for option in fields(TaskArguments)}
        return {name: value for name, value in given.items() if value is not None}

    def _keywords(self) -> dict[str, Any]:
        under_kwargs, direct = super()._keywords(), self._given_directly()
        if twice := sorted(under_kwargs.keys() & direct):
            flag = flag_of(f"env.{twice[0]}")
            raise ConfigError(f"{twice[0]} is given as {flag} and in --env.kwargs. Keep one.")
        return under_kwargs | direct

    def _move_arguments_to_kwargs(self) -> None:
        """So a run folder or a dataset records the same env, whichever way they were given."""
        keywords: Any = self._keywords()
        if direct := self._given_directly():
            if isinstance(self.kwargs, Mapping):
                self.kwargs = keywords
            else:  # as text, which keeps a bound that is infinite
                self.kwargs = (json.dumps(keywords, default=float),)
            vars(self).update(dict.fromkeys(direct))

    def plain_spec(self) -> "EnvSpec | None":
        return None if self.randomize else super().plain_spec()

    def _make(self, spot: Spot) -> Any:
        if not spot.render and (spec := self._tunable_spec()):
            render_headless()
            from plugrl_async.envs.mujoco.env import make_tuned

            ranges, make_plain = read_ranges(self.randomize), partial(self._make_plain, False)
            if tuned := make_tuned(spec, self._keywords(), ranges, make_plain):
                return tuned
        return self._make_plain(self.render or spot.render)

    def _make_plain(self, render: bool) -> Any:
        from plugrl_async.envs.wrappers import Float32

        if not self.randomize:
            return Float32(make_gym(self.name, render, **self._keywords()))
        render_headless()
        from plugrl_async.envs.mujoco.randomizing import Randomized

        randomized = partial(Randomized, ranges=read_ranges(self.randomize))
        return Float32(make_gym(self.name, render, randomized, **self._keywords()))

    def _tunable_spec(self) -> "EnvSpec | None":
        spec = find_spec(self.name)
        is_gymnasiums = str(spec.entry_point).startswith("gymnasium.envs.mujoco.")
        return spec if is_gymnasiums and not self.render else None

    def engine_options(self, num_envs: int) -> dict[str, Any]:
        # Such steps never wait, so a spare thread would have no straggler to pass.
        return {"handover": False} if self._tunable_spec() else {}
