"""libero-v1 on LIBERO's real task files.

Its scene assets are a separate download, so the env itself runs here on a robosuite Lift scene
behind LIBERO's interface.
"""

import numpy as np
import pytest

from plugrl_async._base.rendering import render_headless
from plugrl_async.envs import Spot
from plugrl_async.envs.robots.libero import STEP_LIMITS, Libero, load_suite
from plugrl_async.errors import ConfigError


@pytest.mark.parametrize("suite", STEP_LIMITS)
def test_every_task_has_its_files(suite):
    tasks = load_suite(suite)
    assert len(tasks) == (90 if suite == "libero_90" else 10)
    for task in tasks:
        assert (
            task.bddl_file.is_file() and task.instruction.islower() and "_" not in task.instruction
        )
        assert task.initial_states().shape[0] == 50


def test_tasks_are_spread_over_envs_or_processes():
    tasks = load_suite("libero_spatial")
    assert Libero(task_id=13).assignment(Spot(2, 4)) == (tasks[3], 2, 4)
    assert Libero(spread_tasks=True).assignment(Spot(14, 20)) == (tasks[4], 1, 2)
    assert Libero().assignment(Spot(23, 40, 1, process_id=11, num_processes=20)) == (tasks[1], 3, 4)
    with pytest.raises(ConfigError, match="evenly"):
        Libero(randomize_initial_state=False).make(Spot(0, 3))


@pytest.mark.keeps_descriptors  # robosuite opens its log for good
def test_the_env_on_a_stand_in_scene():
    render_headless()
    from plugrl_async.envs.robots.robosuite_envs import LiberoEnv, _import_robosuite

    robosuite = _import_robosuite()
    lift = robosuite.make(
        "Lift",
        robots="Panda",
        controller_configs=robosuite.load_controller_config(default_controller="OSC_POSE"),
        camera_names=["agentview", "robot0_eye_in_hand"],
        hard_reset=False,
    )

    def set_init_state(state):
        lift.sim.set_state_from_flattened(state)
        lift.sim.forward()
        return lift._get_observations(force_update=True)

    lift.set_init_state = set_init_state
    states = np.array([(lift.reset(), lift.sim.get_state().flatten())[1] for _ in range(2)])
    config = Libero(randomize_initial_state=False, num_steps_wait=2, resize_size=256)
    env = LiberoEnv(config, lift, "lift the cube", states)
    assert [env.reset()[1]["initial_state"] for _ in range(3)] == [0, 1, 0] and lift.timestep == 2
    obs, *_, info = env.step(np.zeros(7))
    raw = lift._get_observations()
    assert (
        obs in env.observation_space and obs["text"] == "lift the cube" and not info["is_success"]
    )
    assert (obs["base"] == raw["agentview_image"][::-1, ::-1]).all()
    assert obs["eef"][3:6] == pytest.approx(
        robosuite.utils.transform_utils.quat2axisangle(raw["robot0_eef_quat"])
    )
