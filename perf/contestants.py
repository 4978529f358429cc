"""Each generator builds one way of stepping envs, then yields the real env steps of every call.

Rows that are dummies or only resets are not steps. Actions are drawn beforehand.
"""

import mmap
import multiprocessing
import multiprocessing.connection
from functools import partial
from itertools import cycle

import gymnasium as gym
import numpy as np

from perf import workloads
from perf.harness import time_calls
from plugrl_async import AsyncVectorEnvWithSkipping, make_vec
from plugrl_async._base.system import usable_cores
from plugrl_async.rollout import Stream

count = np.count_nonzero


def factories(env, num_envs):
    return [workloads.factory(env, index) for index in range(num_envs)]


def actions(space, rows):
    space = gym.vector.utils.batch_space(space, rows)
    space.seed(0)
    return cycle([space.sample() for _ in range(97)])


def drive(envs):
    envs.reset(seed=0)
    resets_are_rows = envs.autoreset_mode is gym.vector.AutoresetMode.NEXT_STEP
    for batch in actions(envs.single_action_space, envs.num_envs):
        infos = envs.step(batch)[4]  # a fault raises, so there are no restart markers
        yield count(infos["valid"]) - (count(infos["reset_only"]) if resets_are_rows else 0)


def ours(env, num_envs, **options):
    envs = AsyncVectorEnvWithSkipping(factories(env, num_envs), **options)
    may_crowd = options.get("num_workers") or env.startswith("apart:")
    assert may_crowd or envs.num_workers <= usable_cores(), "The envs were kept apart."
    yield from drive(envs)


def family(name, num_envs, **options):
    yield from drive(make_vec(name, num_envs, **options))


def streamed_steps(env, num_envs, tuned=False, **options):
    """`Stream`, with a log-probability and a value attached to each action."""
    if tuned:
        envs = make_vec("mujoco-v1", num_envs, env_kwargs={"name": env}, **options)
    else:
        envs = AsyncVectorEnvWithSkipping(factories(env, num_envs), **options)
    stream, numbers = Stream(envs, seed=0), np.zeros(num_envs, np.float32)
    for batch in actions(envs.single_action_space, num_envs):
        rows = len(stream.ready())
        yield len(stream.act(batch[:rows], log_probs=numbers[:rows], values=numbers[:rows]))


def ours_halves(env, num_envs, skip=0.0, fixed=False):
    """`send` and `recv` by halves: whichever envs finish first, or the even and odd in turn."""
    envs = AsyncVectorEnvWithSkipping(factories(env, num_envs), skip=skip)
    envs.reset(seed=0)
    turns = cycle([np.arange(k, num_envs, 2) for k in (0, 1)])
    envs.send(envs.action_space.sample())
    for batch in actions(envs.single_action_space, num_envs):
        rows = envs.recv(env_ids=next(turns)) if fixed else envs.recv(num_envs // 2)
        envs.send(batch[: len(rows)], rows.env_ids)
        yield count(rows.steps)


def numpy_block(num_envs):
    """Gymnasium's own NumPy CartPole, in this process."""
    envs = gym.make_vec("CartPole-v1", num_envs, "vector_entry_point")
    envs.reset(seed=0)
    yield from _next_step_rows(envs)


def ours_blocks(num_envs, blocks):
    make = partial(gym.make_vec, "CartPole-v1", num_envs // blocks, "vector_entry_point")
    yield from drive(AsyncVectorEnvWithSkipping([make] * blocks))


def _bare_loop(fns):
    envs = [fn() for fn in fns]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    for batch in actions(envs[0].action_space, len(envs)):
        for env, action in zip(envs, batch):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        yield len(envs)


def limit(env, num_envs):
    """One bare loop per core over the same envs, with no communication."""
    fns, cores = factories(env, num_envs), usable_cores()
    yield from on_each_core([partial(_bare_loop, fns[core::cores]) for core in range(cores)])


def _time_on_request(start_loop, pipe):
    loop = start_loop()
    while True:
        pipe.send(time_calls(loop, pipe.recv()))


def on_each_core(loops):
    """Each of `loops` starts a generator of steps, in a process of its own."""
    pipes = []
    for loop in loops:
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=_time_on_request, args=(loop, theirs)).start()
        pipes.append(ours)
    seconds = yield None
    while True:
        for pipe in pipes:
            pipe.send(seconds)
        loops = [pipe.recv() for pipe in pipes]
        rate = sum(loop["rate"] for loop in loops)
        cpu = sum(loop["all_us_per_row"] * loop["rate"] for loop in loops) / rate
        seconds = yield {"rate": rate, "workers_us_per_row": cpu, "all_us_per_row": cpu}


def _barrier_worker(fns, span, start, finish, chosen, results):
    envs = [fn() for fn in fns[span]]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    finals, *columns = (array[span] for array in results)
    while True:
        start.acquire()
        outcomes = []
        for k, action in enumerate(chosen[span].copy()):
            *outcome, _ = envs[k].step(action)
            if outcome[2] or outcome[3]:
                finals[k] = outcome[0]
                outcome[0], _ = envs[k].reset()
            outcomes.append(outcome)
        for column, values in zip(columns, zip(*outcomes)):
            column[...] = values
        finish.release()


def barrier(env, num_envs, num_workers=None):
    """The least that a parent with workers can do: no checks, infos, skipping or supervision."""

    def shared(like):
        return np.ndarray(
            (num_envs, *like.shape), like.dtype, mmap.mmap(-1, num_envs * like.nbytes)
        )

    fns, fork = factories(env, num_envs), multiprocessing.get_context("fork")
    sample = fns[0]()
    obs, chosen = sample.observation_space.sample(), shared(sample.action_space.sample())
    results = [shared(like) for like in (obs, obs, np.float64(), np.False_, np.False_)]
    starts, finish = [], fork.Semaphore(0)
    for ids in np.array_split(range(num_envs), num_workers or usable_cores()):
        starts.append(fork.Semaphore(0))
        own = fns, slice(ids[0], ids[-1] + 1), starts[-1], finish, chosen, results
        fork.Process(target=_barrier_worker, args=own).start()
    for batch in actions(sample.action_space, num_envs):
        chosen[...] = batch
        for start in starts:
            start.release()
        for _ in starts:
            finish.acquire()
        copies = [column.copy() for column in results[1:]]
        yield len(copies[0])


def _next_step_rows(envs):
    for batch in actions(envs.single_action_space, envs.num_envs):
        _, _, terminated, truncated, _ = envs.step(batch)
        yield envs.num_envs - count(terminated | truncated)  # each end costs one reset row


def gymnasium(env, num_envs, kind):
    envs = getattr(gym.vector, f"{kind}VectorEnv")(factories(env, num_envs), copy=False)
    envs.reset(seed=0)
    yield from _next_step_rows(envs)


def sb3(env, num_envs):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    envs = SubprocVecEnv(factories(env, num_envs), "fork")
    envs.reset()
    for batch in actions(envs.action_space, num_envs):
        envs.step(batch)
        yield num_envs


def _polled_env(make, pipe):
    env = make()
    pipe.send(env.action_space)
    env.reset()
    while True:
        obs, reward, terminated, truncated, info = env.step(pipe.recv())
        if terminated or truncated:
            obs, _ = env.reset()
        pipe.send((obs, reward, terminated, truncated, info))


def polling(env, num_envs, skip):
    """A process per env. Poll all pipes, and return once all but a share have answered."""
    pipes = {}
    for index, make in enumerate(factories(env, num_envs)):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=_polled_env, args=(make, theirs)).start()
        pipes[ours] = index
    space = [pipe.recv() for pipe in pipes].pop()
    idle, busy = list(pipes), set()
    for batch in actions(space, num_envs):
        for pipe in idle:
            pipe.send(batch[pipes[pipe]])
        busy.update(idle)
        idle, results = [], []
        while len(busy) > int(skip * num_envs):
            for pipe in multiprocessing.connection.wait(busy):
                results.append(pipe.recv())
                busy.remove(pipe)
                idle.append(pipe)
        np.stack([result[0] for result in results])
        yield len(idle)


def envpool(env, num_envs, batch_size, episodic_life=True):
    import envpool

    options = {"num_envs": num_envs, "batch_size": batch_size, "num_threads": usable_cores()}
    if env == "atari":
        env = "Breakout-v5"
        options |= {"reward_clip": False, "repeat_action_probability": 0.0}
        options |= {"episodic_life": episodic_life}
    pool = envpool.make(env, "gymnasium", **options)
    pool.async_reset()
    for batch in actions(pool.action_space, batch_size):
        _, _, terminated, truncated, info = pool.recv()
        pool.send(batch, info["env_id"])
        yield batch_size - count(terminated | truncated)


def ale(num_envs, batch_size, episodic_life=True):
    from ale_py.vector_env import AtariVectorEnv

    options = {"episodic_life": episodic_life, "reward_clipping": False, "batch_size": batch_size}
    envs = AtariVectorEnv("breakout", num_envs, num_threads=usable_cores(), **options)
    envs.reset(seed=0)
    for batch in actions(envs.single_action_space, batch_size):
        _, _, terminated, truncated, _ = envs.step(batch)
        yield batch_size - count(terminated | truncated)


def _puffer_env(env, buf=None, seed=0):
    import pufferlib.emulation

    made = gym.Wrapper(
        workloads.factory(env)()
    )  # hides a buffer method that PufferLib does not use
    return pufferlib.emulation.GymnasiumPufferEnv(env=made, buf=buf)


def puffer(env, num_envs, workers, batch_size):
    import pufferlib.vector

    envs = pufferlib.vector.make(
        partial(_puffer_env, env),
        backend=pufferlib.vector.Multiprocessing,
        num_envs=num_envs,
        num_workers=workers,
        batch_size=batch_size,
        overwork=True,
        zero_copy=batch_size in (num_envs, num_envs // workers),
        sync_traj=False,
    )
    envs.async_reset(0)
    for batch in actions(envs.single_action_space, batch_size):
        _, _, terminated, truncated, *_ = envs.recv()
        ended = count(terminated | truncated)
        envs.send(batch)
        yield batch_size - ended
