"""Games of MPE's simple_spread: ours beside bare loops, SuperSuit, and a process for each game.

A step is one of a whole game, in which its three agents act.
"""

import multiprocessing
from functools import partial
from itertools import cycle

import numpy as np

from perf.contestants import on_each_core
from perf.harness import compete, entry, ratio
from plugrl_async._base.system import usable_cores
from plugrl_async.multiagent import MultiAgentStream

AGENTS, CHOICES = 3, 5


def spread():
    from mpe2 import simple_spread_v3

    return simple_spread_v3.parallel_env()


def wrapped_spread():
    """The same work, but through PettingZoo's wrappers, as for every game that is not MPE's."""
    env = spread()
    env.step = env.step  # a method that has been replaced keeps it off our quick path
    return env


def _actions(num_games):
    return cycle(np.random.default_rng(0).integers(0, CHOICES, (64, num_games, AGENTS)))


def ours(num_games, is_direct=True, **options):
    with MultiAgentStream(
        [spread if is_direct else wrapped_spread] * num_games, seed=0, **options
    ) as stream:
        for actions in _actions(num_games):
            ready = stream.ready()["agent"]
            yield len(stream.act({"agent": actions.ravel()[: len(ready)]})["agent"]) // AGENTS


def _step(env, actions, states):
    """Returns all that a learner needs: the step's results, and what the agents see next."""
    results = env.step(dict(zip(env.agents, actions)))
    state = states and env.state()
    return results, state, None if env.agents else (env.reset(), states and env.state())


def _plain_loop(seeds, states):
    envs = [spread() for _ in seeds]
    for env, seed in zip(envs, seeds):
        env.reset(seed=seed)
    for actions in _actions(len(envs)):
        for env, own in zip(envs, actions):
            _step(env, own, states)
        yield len(envs)


def limit(num_games, states):
    """One bare loop per core, with no communication."""
    seeds, cores = range(num_games), usable_cores()
    yield from on_each_core([partial(_plain_loop, seeds[k::cores], states) for k in range(cores)])


def supersuit(num_games, processes):
    """It has no way to give states."""
    import supersuit as ss

    envs = ss.concat_vec_envs_v1(ss.pettingzoo_env_to_vec_env_v1(spread()), num_games, processes)
    envs.reset(seed=0)
    for actions in _actions(num_games):
        envs.step(actions.ravel())
        yield num_games


def _serve_one_game(pipe, seed):
    (env := spread()).reset(seed=seed)
    while True:
        pipe.send(_step(env, pipe.recv(), False))


def process_per_game(num_games):
    pipes = []
    for seed in range(num_games):
        near, far = multiprocessing.Pipe()
        multiprocessing.Process(target=_serve_one_game, args=(far, seed), daemon=True).start()
        pipes.append(near)
    for actions in _actions(num_games):
        for pipe, own in zip(pipes, actions.tolist()):
            pipe.send(own)
        np.array([[*pipe.recv()[0][0].values()] for pipe in pipes])
        yield num_games


def games():
    many, few, cores = {"num_games": 64}, {"num_games": 32}, usable_cores()
    suits = {
        f"SuperSuit, {n} processes": entry("games:supersuit", **many, processes=n)
        for n in (1, cores, 2 * cores)
    }
    entries = {
        "ours": entry("games:ours", **many),
        "ours, skip 0.5": entry("games:ours", **many, skip=0.5),
        "ours, no quick path": entry("games:ours", **many, skip=0.5, is_direct=False),
        "limit": entry("games:limit", **many, states=True),
        "limit, no states": entry("games:limit", **many, states=False),
        "ours, 32 games": entry("games:ours", **few),
        "a process per game": entry("games:process_per_game", **few),
    }
    results = compete(entries | suits, 0.6, 25)
    return results, [
        ratio(results, "ours", "limit"),
        ratio(results, "ours", "limit, no states"),
        ratio(results, "ours, no quick path", "limit"),
        ratio(results, "ours", *suits),
        ratio(results, "ours, skip 0.5", *suits),
        ratio(results, "ours, no quick path", *suits),
        ratio(results, "ours, 32 games", "a process per game"),
    ]
