"""Plan without learning: try random action sequences from a saved state, and follow the best.

    python examples/random_shooting.py --env HalfCheetah-v5

It needs the mujoco extra.
"""

import numpy as np
import tyro

from plugrl_async import make_vec


def best_plan(planners, state, plans):
    """`plans` is [steps, envs, action]. Every env starts from `state`, and tries its own."""
    planners.set_state(state)
    planners.send(plans, chunk=True)  # an env stops at its episode's end
    return plans[:, planners.recv(by_id=True).rewards.argmax()]


def play(env, choose, steps, seed):
    """Returns an episode's return. `choose` gives the actions of the next few steps."""
    env.reset(seed=seed)
    total = 0.0
    while steps > 0:
        env.send(choose()[:steps, None], chunk=True)
        result = env.recv()
        total, steps = total + result.rewards[0], steps - result.steps[0]
        if result.terminated[0] or result.truncated[0]:
            break
    return total


def main(
    env: str = "HalfCheetah-v5",
    steps: int = 200,
    candidates: int = 64,
    horizon: int = 10,
    follow: int = 2,
    seed: int = 0,
):
    """Each search tries `candidates` plans of `horizon` steps, and plays `follow` of the best."""
    rng = np.random.default_rng(seed)
    with (
        make_vec("mujoco-v1", 1, name=env) as real,
        make_vec("mujoco-v1", candidates, name=env) as planners,
    ):
        space = real.single_action_space

        def draw(*lead):
            return rng.uniform(space.low, space.high, (*lead, *space.shape))

        def search():
            (state,) = real.get_state()
            return best_plan(planners, state, draw(horizon, candidates))[:follow]

        at_random, planned = (
            play(real, lambda: draw(1), steps, seed),
            play(real, search, steps, seed),
        )
    print(f"Return in {steps} steps: {planned:,.1f} by search, and {at_random:,.1f} at random.")
    return planned, at_random


if __name__ == "__main__":
    tyro.cli(main)
