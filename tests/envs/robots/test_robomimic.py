"""robomimic-v1 on robosuite, rendering headless."""

from functools import partial

import numpy as np
import pytest

from plugrl_async.envs import Spot
from plugrl_async.envs.robots.robomimic import Robomimic
from tests.envs.test_families import first_request

SMALL = {"agentview_image_size": (48, 64)}


@pytest.mark.parametrize(
    ("name", "text", "arms", "cameras"),
    [
        ("lift", "Lift", 1, 0),
        ("can-img", "PickPlaceCan", 1, 1),
        ("square", "NutAssemblySquare", 1, 0),
        ("transport-img", "TwoArmTransport", 2, 2),
    ],
)
def test_wire_keys(policy_server, run, name, text, arms, cameras):
    request = first_request(
        policy_server, run, f"robomimic-v1 --env.name {name} --env.agentview-image-size 48 64"
    )
    wrists = {f"robot{k}_eye_in_hand": (96, 96, 3) for k in range(cameras)}
    assert {k: v.shape[1:] for k, v in request.obs["images"].items()} == {
        "agentview": (48, 64, 3),
        **wrists,
    }
    assert {"object", f"robot{arms - 1}_eef_vel_lin", "robot0_joint_pos"} <= request.obs[
        "states"
    ].keys()
    assert request.obs["text"][0] == text and request.action_space.shape == (7 * arms,)
    assert all(image.std() > 5 for image in request.obs["images"].values())


def test_envs_that_share_a_worker_keep_their_own_context_and_seed(engine):
    fns = [partial(Robomimic(name="lift-img", horizon=3, **SMALL).make, Spot(i)) for i in range(2)]
    seen = []
    for workers in (1, 2):
        envs = engine(fns, num_workers=workers, skip=0.5, autoreset_mode="SameStep")
        envs.reset(seed=3)
        envs.send(np.ones((4, 2, 7)) * [[1], [-1]], chunk=True)
        batch = envs.recv(2)
        assert batch.truncated.all() and (batch.steps == 3).all()
        seen.append(list(batch.infos["final_obs"][np.argsort(batch.env_ids)]))
    np.testing.assert_equal(*seen)
    assert (seen[0][0]["images"]["agentview"] != seen[0][1]["images"]["agentview"]).any()


def test_a_scripted_lift_succeeds(engine):
    envs = engine([partial(Robomimic(name="lift", **SMALL).make, Spot())])
    states, closed_for = envs.reset(seed=0)[0]["states"], 0
    for _ in range(150):
        gap = states["object"][0, :3] - states["robot0_eef_pos"][0]
        closed_for += bool(closed_for or np.linalg.norm(gap) < 0.01)
        move = [0, 0, 1] if closed_for > 10 else np.clip(gap * [15, 15, 6], -1, 1)
        obs, rewards, terminated, _, infos = envs.step([[*move, 0, 0, 0, 1 if closed_for else -1]])
        states = obs["states"]
        if terminated[0]:
            break
    assert terminated[0] and rewards[0] == 1 and infos["is_success"][0]
