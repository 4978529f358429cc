"""A user's env is saved exactly, or is refused by name."""

import enum
import random
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from plugrl_async import check_env, errors
from tests.snapshots.replay import assert_restores, ends_in
from tests.toys import Changeable, Counter, Masked, Sampled

MOVES, VISITS = {0: 1.0, 1: -1.0}, []
TOTAL = 0


class Mood(enum.Enum):
    CALM, WILD = 1, 2


class Helper:
    def __init__(self, env):
        self.env, self.calls = env, 0


class Tangled(Counter):
    """Its attributes refer to each other, and some exist only in some episodes."""

    __slots__ = ("mood",)

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self.board, self.mood, self.helper = np.zeros((3, 3)), Mood.CALM, Helper(self)
        self.row, self.rng, self.phase = self.board[1, ::2], self.np_random, self.early
        self.noise = gym.spaces.Discrete(50, seed=int(self.rng.integers(99)))
        return result

    def early(self):
        self.phase = lambda: self.t
        return 0

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.row += MOVES[action % 2] * self.rng.random()
        self.helper.calls += self.helper.env.t
        self.mood = Mood.WILD if self.mood is Mood.CALM else Mood.CALM
        if self.episode > 3:
            for name in ["bonus"]:
                setattr(self, name, 1000)
        parts = self.board.sum(), self.helper.calls, self.mood.value, self.phase()
        return obs, sum(parts) + self.noise.sample() + getattr(self, "bonus", 0), *rest


class Global(Counter):
    def observe(self, action):
        return super().observe(np.random.random() + random.random() + self.action_space.sample())


class Scientific(Counter):
    """It draws as Gymnasium's tutorial does, and SciPy takes its numbers from `np.random`."""

    window = None

    def observe(self, action):
        from scipy import stats

        assert action < 100
        return super().observe(stats.norm.rvs())

    def render(self):
        import pygame

        self.window = self.window or pygame.display.set_mode((8, 8))


class Locked(Counter):
    def __init__(self):
        super().__init__()
        self.guard = threading.Lock()


class Rebuilt(Counter, gym.utils.EzPickle):
    def __init__(self):
        super().__init__()
        gym.utils.EzPickle.__init__(self)


class World:
    def __init__(self, size):
        self.size, self.time = size, 0.5

    def __reduce__(self):
        return World, (self.size,)


class HoldsRebuilt(Counter):
    def __init__(self):
        super().__init__()
        self.world = World(3)


class Assigns(Counter):
    def observe(self, action):
        global TOTAL
        TOTAL += 1
        return super().observe(TOTAL)


class Appends(Counter):
    def observe(self, action):
        VISITS.append(action)
        return super().observe(len(VISITS))


class SavesItself(Assigns, Locked):
    def get_snapshot(self):
        return TOTAL, self.episode, self.t, self.np_random

    def set_snapshot(self, snapshot):
        global TOTAL
        TOTAL, self.episode, self.t, self.np_random = snapshot


class HoldsAnother(Counter):
    """What it calls `env` cannot be saved by its attributes."""

    def __init__(self):
        super().__init__()
        self.env = Locked()

    def get_snapshot(self):
        return self.episode, self.t, self.np_random

    def set_snapshot(self, snapshot):
        self.episode, self.t, self.np_random = snapshot


class UsesOurNames(Counter):
    def observe(self, action):
        self.env = self.spec = [*getattr(self, "env", ()), action][-2:]
        return super().observe(sum(self.env) + sum(self.spec))


class Swaps(gym.Wrapper):
    def reset(self, **kwargs):
        self.env = Counter(4)
        return self.env.reset(seed=7)


class Forgets(SavesItself):
    def set_snapshot(self, snapshot):
        self.episode, self.t, self.np_random = snapshot[1:]


SAVED = {
    "tangled": partial(Tangled, 5),
    "infos": Changeable,
    "global generators": Global,
    "libraries": Scientific,
    "two methods": lambda: gym.wrappers.TimeLimit(SavesItself(), 2),
    "two methods around another": HoldsAnother,
    "our names": UsesOurNames,
    "swapped": lambda: Swaps(Counter()),
}


@pytest.mark.parametrize("factory", SAVED.values(), ids=SAVED)
def test_it_goes_on_exactly_in_a_new_process_and_in_its_own(engine, factory):
    source = engine([factory])
    assert ends_in(assert_restores(source, engine([factory]), 7)).all()
    assert_restores(source, source, 2)


def test_observations_of_any_space(engine):
    space = gym.spaces.Dict(
        say=gym.spaces.Text(5),
        pair=gym.spaces.Tuple([gym.spaces.Discrete(9), gym.spaces.MultiBinary(3)]),
    )
    factories = [partial(Sampled, space)] * 2
    assert_restores(engine(factories), engine(factories), 3, 6)


def test_an_info_that_was_pickled_does_not_outlive_its_step(engine):
    class Quiet(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"say": "so"} if action else {}

    envs = engine([partial(Quiet, 9)])
    envs.reset()
    for action in (1, 0, 1):
        envs.step([action])
        assert ("say" in envs.set_state(envs.get_state())[1]) == action


@pytest.mark.parametrize(
    "factory, named",
    [
        (Locked, r"Locked\.guard cannot be pickled.*get_snapshot"),
        (Rebuilt, "Rebuilt is an EzPickle"),
        (HoldsRebuilt, r"HoldsRebuilt\.world .* World would only be made anew"),
        (Assigns, "assigns TOTAL"),
        (partial(gym.make, "LunarLander-v3"), "LunarLander is an EzPickle"),
        (partial(gym.make_vec, "CartPole-v1", 2), "a row of a batched env"),
    ],
)
def test_what_cannot_be_saved_is_named_and_goes_on(engine, factory, named):
    envs = engine([factory])
    envs.reset(seed=0)
    with pytest.raises(errors.ConfigError, match=f"Env 0 cannot be saved: .*{named}"):
        envs.get_state()
    assert envs.step(envs.action_space.sample())[4]["valid"].all()


def test_global_generators_that_are_shared_are_refused(engine):
    envs = engine([Global] * 2, num_workers=1)
    envs.reset()
    with pytest.raises(errors.ConfigError, match="global random generator"):
        envs.get_state()


def test_a_state_no_longer_fits_once_a_value_of_the_module_has_changed(engine):
    envs = engine([Appends])
    envs.reset()
    states = envs.get_state()
    envs.step([0])
    with pytest.raises(errors.ConfigError, match="VISITS"):
        envs.set_state(states)


@pytest.mark.parametrize(
    "factory, finding", [(Masked, None), (Locked, "guard"), (Forgets, "differed after a restore")]
)
def test_check_says_whether_an_env_restores(factory, finding):
    report = check_env(factory, steps=12)
    assert report.restores is (finding is None)
    assert (finding or "") in report.findings.get("restores", "")
    assert f"Restores exactly from a state:   {'NO' if finding else 'yes'}" in str(report)
