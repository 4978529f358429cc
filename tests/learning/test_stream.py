"""`Stream` returns each real transition once, with its own action and extras, and nothing else."""

from collections import defaultdict
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from plugrl_async import RemoteVectorEnv, wrappers
from plugrl_async.errors import ConfigError, EnvError, InvalidAction, NotReady
from plugrl_async.rollout import Stream
from plugrl_async.transitions.infos import split
from tests.relay import Relay
from tests.toys import Changeable, Counter, Faulty, Sampled

MODES = ["NextStep", "SameStep", "Disabled"]
DELAYS = [0] * 6 + [0.004]


class Audit:
    """Drives a stream over `Counter`s, and checks each row against the one before it."""

    def __init__(self, stream, choose=None):
        self.stream, self.rng = stream, np.random.default_rng(0)
        self.choose = choose or (lambda ready: self.rng.integers(99, size=len(ready)))
        self.given, self.expected = {}, {}  # by env: what is in flight, and its next observation
        self.rows, self.starts = defaultdict(list), defaultdict(list)
        self.restarts = self.partial = self.tickets = 0

    def call(self, among=None):
        ready = self.stream.ready(among)
        assert len(ready) or among is not None
        actions, tickets = self.choose(ready), self.tickets + np.arange(len(ready))
        self.tickets, self.partial = self.tickets + len(ready), self.partial + bool(self.given)
        for k, i in enumerate(ready.env_ids.tolist()):
            obs = ready.observations[k]
            assert i not in self.given and ready.first[k] == (obs[1] == 0) == (
                i not in self.expected
            )
            assert (obs == self.expected.pop(i, obs)).all()
            self.given[i] = obs.copy(), actions[k], tickets[k]
            self.starts[i].append(split(ready.infos, k))
        ready.observations[...] = np.nan  # they are the caller's
        steps = self.stream.act(actions, ticket=tickets, state=(tickets / 2, {"row": -tickets}))
        actions[...] = tickets[...] = -1
        assert len(set(steps.env_ids.tolist())) == len(steps)
        for k, i in enumerate(steps.env_ids.tolist()):
            (obs, action, ticket), after = self.given.pop(i), steps.next_observations[k].copy()
            assert (steps.observations[k] == obs).all() and steps.actions[k] == action
            half, nested = steps.extras["state"]
            assert steps.extras["ticket"][k] == ticket == 2 * half[k] == -nested["row"][k]
            assert (
                after[:3].tolist() == [obs[0], obs[1] + 1, action] and steps.rewards[k] == after[1]
            )
            flags = steps.terminated[k], steps.truncated[k]
            self.rows[i].append((action, after, *flags, split(steps.infos, k)))
            if not any(flags):
                self.expected[i] = after
        steps.next_observations[...] = np.nan
        for i in steps.restarted_env_ids.tolist():
            self.restarts += self.given.pop(i, None) is not None
        return steps

    def replay(self, fns):
        """Each env alone, with the same seed and actions, gives the same rows and infos."""
        for i, fn in enumerate(fns):
            env, shown = fn(delays=None), iter(self.starts[i])
            info = env.reset(seed=i)[1]
            for action, after, terminated, truncated, step_info in self.rows[i]:
                np.testing.assert_equal(next(shown), info)
                obs, _, *flags, info = env.step(action)
                step_info.pop("episode_id", None)
                np.testing.assert_equal(
                    (after, [terminated, truncated], step_info), (obs, flags, info)
                )
                info = env.reset()[1] if any(flags) else info


def varied():
    return [
        partial(Changeable, n, delays=DELAYS, truncates=n % 2 == 0) for n in (1, 1, 2, 3, 4, 50)
    ]


@pytest.mark.parametrize("mode", MODES)
def test_every_transition_is_real_and_paired(make, mode):
    envs = make(varied(), skip=0.5, autoreset_mode=mode, dummy="zeros", num_workers=2)
    for envs.skip in (0.5, 1, "auto", 0):
        audit = Audit(Stream(envs, seed=0))
        while min(len(audit.rows[i]) for i in range(6)) < 12:
            audit.call()
        audit.replay(varied())
        assert bool(audit.partial) == bool(envs.skip) or envs.skip == "auto"


@pytest.mark.parametrize("mode", MODES)
def test_envs_can_be_held_back(engine, mode):
    audit = Audit(Stream(engine(varied(), skip=0.5, autoreset_mode=mode), seed=0))
    while min(len(audit.rows[i]) for i in range(6)) < 12:
        audit.call(audit.rng.random(6) < 0.4)
    while audit.stream.in_flight.any():
        audit.call(np.zeros(6, bool))
    assert not audit.given and not len(audit.stream.wait()) and not len(audit.stream.wait())
    audit.replay(varied())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("base", [gym.vector.VectorWrapper, wrappers.RecordEpisodeStatistics])
def test_a_wrapper_that_has_its_own_step_is_not_bypassed(engine, mode, base):
    class Own(base):
        calls = 0

        def step(self, actions):
            self.calls += 1
            return self.env.step(actions)

    own = Own(engine(varied(), skip=0.5, autoreset_mode=mode, copy=False))
    envs = wrappers.RecordEpisodeStatistics(own)
    audit = Audit(Stream(envs, seed=0))
    for _ in range(60):
        audit.call()
    lengths = [row[4].pop("episode")["l"] for row in audit.rows[3] if row[2]]
    assert own.calls >= 60 and audit.partial and set(lengths) == {3}
    with pytest.raises(ConfigError, match="Own has only step"):
        audit.stream.ready(np.ones(6, bool))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_a_restart_gives_no_transition(engine, mode, fault):
    fns = [partial(Faulty, fault, length=n, delays=DELAYS) for n in (2, 3, 50, 50)]
    envs = engine(
        fns, skip=0.5, autoreset_mode=mode, on_error="restart", max_restarts=99, num_workers=2
    )
    audit = Audit(Stream(envs, seed=0))
    for doomed in (0, 3):
        armed, before = [doomed], audit.restarts

        def choose(ready, armed=armed):
            chosen = np.isin(ready.env_ids, armed) & ~ready.first
            if chosen.any():
                armed.clear()
            return np.where(chosen, 99, 5)

        audit.choose = choose
        while audit.restarts == before:
            audit.call()
        count = len(audit.rows[doomed])
        while len(audit.rows[doomed]) < count + 5:
            audit.call()
    assert {row[0] for rows in audit.rows.values() for row in rows} == {5}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_blocks_and_their_restarts(engine, mode):
    fns = [partial(Faulty, length=n) for n in (1, 2, 50)]
    block = partial(gym.vector.SyncVectorEnv, fns, autoreset_mode=mode)
    envs = engine([block] * 2, skip=0.5, autoreset_mode=mode, on_error="restart", max_restarts=99)
    audit = Audit(Stream(envs, seed=0))
    audit.choose = lambda ready: np.where(ready.observations[:, 1] == 3 + audit.restarts % 2, 99, 1)
    while audit.restarts < 12:
        audit.call()
    assert len(audit.rows) >= 3


def test_nested_spaces(make):
    space = spaces.Dict(
        arm=spaces.Tuple([spaces.Box(-1, 1, (2, 3)), spaces.Discrete(4)]), say=spaces.Text(5)
    )
    envs = make([partial(Sampled, space)] * 2, skip=0.5, autoreset_mode="SameStep")
    stream, twins, pending = Stream(envs, seed=0), [Sampled(space), Sampled(space)], {}
    shown = [twin.reset(seed=i)[0] for i, twin in enumerate(twins)]

    def rows(batch, size):
        return list(iterate(gym.vector.utils.batch_space(space, size), batch)) if size else []

    for _ in range(10):
        ready = stream.ready()
        ids = ready.env_ids.tolist()
        np.testing.assert_equal(rows(ready.observations, len(ids)), [shown[i] for i in ids])
        pending |= {i: space.sample() for i in ids}
        actions = concatenate(space, [pending[i] for i in ids], create_empty_array(space, len(ids)))
        steps = stream.act(actions)
        parts = (
            rows(x, len(steps))
            for x in (steps.observations, steps.actions, steps.next_observations)
        )
        for i, *found in zip(steps.env_ids.tolist(), *parts, strict=True):
            after, _, done, *_ = twins[i].step(pending[i])
            np.testing.assert_equal(found, [shown[i], pending[i], after])
            shown[i] = twins[i].reset()[0] if done else after


def test_a_late_result_comes_with_what_its_own_action_had(engine, gate):
    stream = Stream(engine([partial(Counter, 99, gate=gate), partial(Counter, 99)], skip=0.5))
    stream.ready()
    stream.act([7, 8], note=["late", "x"], weight=[1, 2], h=torch.ones(2, 3, requires_grad=True))
    for _ in range(3):
        assert stream.ready().env_ids.tolist() == [1]
        stream.act([9], note=["a longer one"], weight=[0.5], h=torch.zeros(1, 3))
    gate.open()
    steps = stream.wait()
    assert (steps.env_ids, steps.actions, steps.extras["note"], steps.extras["weight"]) == (
        0,
        7,
        "late",
        1,
    )
    assert torch.equal(steps.extras["h"], torch.ones(1, 3)) and stream.ready().env_ids.tolist() == [
        0,
        1,
    ]


@pytest.mark.parametrize("mode", MODES)
def test_the_wrappers_see_only_real_steps(make, mode):
    plain = make([partial(Counter, 3, delays=DELAYS)] * 4, skip=0.5, autoreset_mode=mode)
    episodes = wrappers.RecordEpisodeStatistics(plain)
    observations = wrappers.NormalizeObservation(episodes)
    stream, ends = Stream(wrappers.NormalizeReward(observations)), 0
    for _ in range(60):
        steps = stream.act(np.zeros(len(stream.ready()), int))
        if steps.terminated.any():
            assert (steps.infos["_episode"] == steps.terminated).all()
            assert (steps.infos["episode"]["r"] == 6 * steps.terminated).all()
            finals = steps.next_observations[steps.terminated, 1]
            assert (
                finals == observations.normalize(np.full(4, 3.0))[1]
            ).all() or mode != "SameStep"
        ends += steps.terminated.sum()
    assert ends == episodes.episode_count > 0 and set(episodes.length_queue) == {3}


def test_mistakes_are_named_and_cost_nothing(engine):
    envs = engine([Counter] * 2)
    stream = Stream(envs)
    with pytest.raises(NotReady, match="without ready"):
        stream.act([1, 1])
    stream.ready()
    stream.act([1, 1], value=np.zeros(2))
    stream.ready()
    for actions, extras, message in [
        ([1], {"value": [0, 0]}, r"actions has shape \(1,\)"),
        ([1, 1], {"value": 0.5}, r"extras\['value'\] has shape \(\), but must have 2 rows"),
        ([1, 1], {"value": np.zeros((2, 2))}, "another type or row shape"),
        ([1, 1], {"other": [0, 0]}, r"has the parts \['other'\], but had \['value'\]"),
    ]:
        with pytest.raises(InvalidAction, match=message):
            stream.act(actions, **extras)
    assert stream.act([2, 3], value=[4, 5]).next_observations[:, 1:3].tolist() == [[2, 2], [2, 3]]
    with pytest.raises(ConfigError, match="among must be 2 bools"):
        stream.ready([0, 1])
    envs.reset()
    with pytest.raises(NotReady, match="from elsewhere"):
        stream.ready()
    with pytest.raises(ConfigError, match=r"infos\['valid'\]"):
        Stream(gym.vector.SyncVectorEnv([Counter]))
    with pytest.raises(ConfigError, match="not a Counter"):
        Stream(Counter())


def test_after_an_error_it_does_not_guess(engine):
    stream = Stream(engine([Faulty]))
    stream.ready()
    with pytest.raises(EnvError):
        stream.act([99])
    with pytest.raises(NotReady, match="ended by EnvError"):
        stream.ready()


@pytest.mark.parametrize("mode", MODES)
def test_a_lost_host_invents_nothing_and_comes_back(env_host, stack, mode):
    fns = [partial(Counter, 2), partial(Counter, 10**6)]
    near, far = (env_host(fns, autoreset_mode=mode, backend="thread") for _ in range(2))
    stack.callback((relay := Relay(int(far.rpartition(":")[2]))).close)
    envs = RemoteVectorEnv([near, f"127.0.0.1:{relay.port}"], on_error="restart")
    audit = Audit(Stream(stack.enter_context(envs), seed=0))
    for _ in range(3):
        before = audit.restarts
        relay.cut()
        while audit.restarts == before:
            audit.call()
        counts = [len(audit.rows[i]) for i in range(4)]
        while any(len(audit.rows[i]) < counts[i] + 4 for i in range(4)):
            audit.call()


class Movable(Counter):
    def put(self, t):
        self.t = t

    def set_state(self, native):
        """As with a native simulator, nothing in Python shows the change."""


@pytest.mark.parametrize(
    "move",
    [
        lambda envs: envs.step([0, 0]),
        lambda envs: envs.send([0], [1]),
        lambda envs: envs.call("put", 7),
        lambda envs: envs.call("set_state", b""),
        lambda envs: envs.set_attr("t", 7),
    ],
)
def test_envs_that_are_moved_from_elsewhere_end_the_stream(engine, move):
    stream = Stream(envs := engine([partial(Movable, 99)] * 2))
    stream.act([1] * len(stream.ready()))
    envs.call("render"), envs.get_attr("t"), envs.set_attr("length", 50)  # these move nothing
    assert stream.act([1] * len(stream.ready())).next_observations[:, 1].tolist() == [2, 2]
    stream.ready()
    move(envs)
    with pytest.raises(NotReady, match="This stream was ended"):
        stream.act([1, 1])


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_buffers_stay_current(engine, mode):
    envs = engine(
        [partial(Counter, n, delays=DELAYS) for n in (2, 3)], skip=0.5, autoreset_mode=mode
    )
    envs.use_buffers(observations := np.zeros((2, 4)), rewards := np.zeros(2))
    ready = (stream := Stream(envs, seed=0)).ready()
    for _ in range(20):
        assert (observations[ready.env_ids] == ready.observations).all()
        steps, ready = stream.act([1] * len(ready)), stream.ready()
        assert (rewards[steps.env_ids] == steps.rewards).all()
        assert rewards.sum() == steps.rewards.sum()


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
def test_gymnasiums_statistics_are_refused_where_they_would_count_dummies(engine, name):
    envs = getattr(gym.wrappers.vector, name)(engine([Counter] * 2))
    assert len(Stream(envs).ready()) == 2
    envs.unwrapped.skip = 0.5
    with pytest.raises(ConfigError, match=f"plugrl_async.wrappers.{name}"):
        Stream(envs)
