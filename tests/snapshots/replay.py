"""Save envs, go on with them, and require the same from others that were given their states."""

import pickle

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

_OF_THE_ENGINE = ("valid", "reset_only", "restarted", "offline", "episode_id")


def own(infos):
    """Without the engine's flags, and without the time that an episode took."""
    kept = {key: x for key, x in infos.items() if key.lstrip("_") not in _OF_THE_ENGINE}
    if "episode" in kept:
        kept["episode"] = kept["episode"] | {"t": 0}
    if "final_info" in kept:
        kept["final_info"] = own(kept["final_info"])
    return kept


def play(envs, steps, seed):
    envs.action_space.seed(seed)
    results = [envs.step(envs.action_space.sample()) for _ in range(steps)]
    return [(*result[:4], result[4]["reset_only"], own(result[4])) for result in results]


def assert_same(found, expected):
    for step, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert data_equivalence(ours, theirs, exact=True), f"step {step}"


def ends_in(results):
    """How many episodes each env has ended."""
    return np.sum([result[2] | result[3] for result in results], 0)


def assert_restores(source, target, before=7, after=30):
    """`target` has a past of its own, or none. Returns the results that both gave."""
    source.reset(seed=0)
    obs, *_, infos = play(source, before, 1)[-1]
    states = pickle.loads(pickle.dumps(source.get_state()))
    expected = play(source, after, 2)
    shown = target.set_state(states)
    ended = "final_obs", "_final_obs", "final_info", "_final_info"
    assert_same(
        [shown[0], own(shown[1])], [obs, {k: x for k, x in infos.items() if k not in ended}]
    )
    assert_same(play(target, after, 2), expected)
    return expected
