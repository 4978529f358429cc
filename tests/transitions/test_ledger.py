"""The ledger and the episode counter, with no engine, against a plain loop over each env."""

import random

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from plugrl_async.transitions.episodes import Ending, EpisodeCounter
from plugrl_async.transitions.ledger import Ledger
from plugrl_async.transitions.needs import Needs
from plugrl_async.transitions.steps import Results
from tests.toys import Counter

SIZE, HORIZON, CRASH = 6, 3, 99


def make(env_id):
    return Counter(length=1 + 2 * env_id, truncates=env_id % 2 == 1)


def run_chunk(env, chunk):
    """The last observation, the summed reward, the steps that ran, and the two flags."""
    total = steps = 0
    for action in chunk:
        obs, reward, terminated, truncated, _ = env.step(action)
        total, steps = total + reward, steps + 1
        if terminated or truncated:
            break
    return obs, total, steps, terminated, truncated


def plain_loop(env_id, chunks):
    """One env alone, which gives its transitions and its episodes' totals."""
    env, transitions, episodes, total, length = make(env_id), [], [], 0, 0
    obs = env.reset(seed=env_id)[0]
    for chunk in chunks:
        ending = Ending.FAULT
        if chunk[0] != CRASH:
            after, reward, steps, terminated, truncated = run_chunk(env, chunk)
            transitions.append((obs, chunk, reward, after, steps, terminated, truncated))
            obs, total, length = after, total + reward, length + steps
            ending = Ending.TERMINATED if terminated else Ending.TIME_LIMIT if truncated else None
        if ending:
            episodes.append((env_id, ending, total, length))
            obs, total, length = env.reset()[0], 0, 0
    return transitions, episodes


class Hosted:
    """An env that answers as the engine's workers do, in one autoreset mode."""

    def __init__(self, env_id, mode):
        self.env, self.same_step = make(env_id), mode is AutoresetMode.SAME_STEP
        self.shown = self.env.reset(seed=env_id)[0]

    def reset(self):
        self.shown = self.env.reset()[0]
        return 0.0, 0, False, False, True, False, self.shown

    def step(self, chunk):
        if chunk[0] == CRASH:
            row = 0.0, 0, False, True, False, True, self.shown
        else:
            self.shown, reward, steps, terminated, truncated = run_chunk(self.env, chunk)
            row = reward, steps, terminated, truncated, False, False, self.shown
        if self.same_step and (row[2] or row[3]):
            self.reset()
        return row


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("seed", range(8))
def test_any_delays_chunks_and_restarts_give_what_a_plain_loop_gives(mode, seed):
    rng, horizon = random.Random(seed), HORIZON if seed % 2 else 1
    envs, everyone = [Hosted(i, mode) for i in range(SIZE)], np.arange(SIZE)
    ledger = Ledger(SIZE if seed % 4 < 2 else None)
    needs, counter = Needs(SIZE, mode, None), EpisodeCounter(SIZE)
    ledger.show(everyone, np.array([env.shown for env in envs]))
    needs.idle[:] = True
    given, found, episodes = ([[] for _ in envs] for _ in range(3))
    running, restarts = {}, 0
    for call in range(200):
        last_call = call == 199
        ids = np.array([i for i in np.flatnonzero(needs.idle) if rng.random() < 0.8], np.intp)
        chunks = np.array([rng.choices(range(CRASH), k=horizon) for _ in ids], int)
        chunks = chunks.reshape(len(ids), horizon)
        chunks[[rng.random() < 0.05 for _ in ids], 0] = CRASH
        ledger.act(ids, chunks, {"turn": np.array([len(given[i]) for i in ids], int)})
        for i, chunk in zip(ids, chunks):
            given[i].append(chunk)
            running[i] = envs[i].step(chunk)
        running |= {i: envs[i].reset() for i in np.flatnonzero(needs.due)}
        needs.acted(ids)

        arrived = [i for i in running if last_call or rng.random() < 0.5]
        rng.shuffle(arrived)
        if not arrived:
            continue
        ids = np.array(arrived)
        results = Results(ids, *map(np.array, zip(*map(running.pop, arrived))))
        steps = ledger.settle(results)
        ledger.show(ids, np.array([envs[i].shown for i in arrived]))
        needs.received(ids, results, None)
        restarts += len(steps.restarted_env_ids)
        for total in counter.count(results):
            episodes[total.env_id].append(total)
        for k, i in enumerate(steps.env_ids):
            assert steps.extras["turn"][k] == len(given[i]) - 1
            names = "observations actions rewards next_observations steps terminated truncated"
            found[i].append(tuple(getattr(steps, name)[k] for name in names.split()))

    assert restarts == sum(chunk[0] == CRASH for chunks in given for chunk in chunks) > 0
    for i in range(SIZE):
        expected_transitions, expected_episodes = plain_loop(i, given[i])
        np.testing.assert_equal(found[i], expected_transitions)
        assert episodes[i] == expected_episodes and len(expected_episodes) > 2


def test_the_rows_of_one_env_owe_their_reset_together():
    needs, nobody = Needs(4, AutoresetMode.NEXT_STEP, np.array([0, 0, 2, 2])), np.zeros(4, bool)
    first = np.arange(4) == 0
    needs.received(..., Results(np.arange(4), nobody, nobody, nobody, first, nobody, first), None)
    assert needs.due.tolist() == [True, True, False, False] == (~needs.idle).tolist()


def test_a_reset_cuts_an_episode_only_if_that_had_begun():
    counter, no, yes = EpisodeCounter(2), np.zeros(2, bool), np.ones(2, bool)
    counter.add(1, 2.5, 1)
    totals = counter.count(Results(np.arange(2), np.zeros(2), np.zeros(2, int), no, no, yes, no))
    assert totals == [(1, Ending.RESET, 2.5, 1)] and not counter.lengths.any()


def test_a_counter_that_grows_keeps_its_open_episodes():
    counter = EpisodeCounter(1)
    counter.add(0, 1.5, 2)
    counter.grow(3)
    counter.grow(2)
    counter.add(2, 4.0, 1)
    assert counter.end(0, Ending.STOPPED)[2:] == (1.5, 2)
    assert counter.end(2, Ending.STOPPED)[2:] == (4.0, 1)
