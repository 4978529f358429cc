"""Every env behind a D4RL name."""

import pytest

from plugrl_async.envs import Spot
from plugrl_async.envs.robots.d4rl import D4RL, TASKS

SIZES = {"halfcheetah": 17, "hopper": 11, "walker2d": 17, "ant": 105, "pen": 45, "hammer": 46}
SIZES |= {"relocate": 39, "door": 39, "maze2d": 4, "antmaze": 29, "kitchen": 59}


@pytest.mark.parametrize("name", {repr(task): name for name, task in TASKS.items()}.values())
def test_it_steps_with_a_flat_state(name):
    family = D4RL(name=name)
    family.check()
    env = family.make(Spot())
    env.reset(seed=0)
    assert env.step(env.action_space.sample())[0].shape == (SIZES[name.split("-")[0]],)
