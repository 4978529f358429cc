"""With default arguments, envs share a process only if that cannot change their results."""

import os
import sys
import types
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from plugrl_async import make_vec, open_dataset
from plugrl_async._base import limits
from plugrl_async.errors import ConfigError
from plugrl_async.vector.workers.sharing import SharingRule
from tests.awkward import InGlobal
from tests.toys import Counter, Gate, until
from tests.vector.test_lifecycle import output_of

MODULE = """
import collections, dataclasses, enum, functools, logging, math, os, random, sys, typing
import gymnasium as gym, numpy as np
{top}
class Env(gym.Env):
    metadata = {{"render_modes": []}}
    observation_space, action_space = gym.spaces.Box(-1e9, 1e9, (1,)), gym.spaces.Discrete(2)
    {members}
    def __init__(self, given=None):
        assert None not in self.metadata["render_modes"]
        self.given, self.t, self.log = given, 0, []
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {{}}
    def step(self, action):
        {step}
        return np.float32([x]), 0.0, False, False, {{}}
def make():
    {make}
"""


@pytest.fixture
def users_module(monkeypatch):
    def load(step="x = 0", top="", members="", make="return Env()"):
        module = types.ModuleType("users_envs")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(MODULE.format(**locals()), vars(module))
        return module

    return load


def case(step="x = 0", **parts):
    return pytest.param({"step": step, **parts}, id=" | ".join([step, *parts.values()])[:70])


STATEFUL = [
    case("global N; N += 1; x = N", top="N = 0"),
    case("L.append(1); x = len(L)", top="L = []"),
    case("x = bump()", top="L = [[]]\ndef bump(): L[0].append(1); return len(L[0])"),
    case("T[0].append(1); x = len(T[0])", top="T = ([],)"),
    case("x = next(G)", top="G = iter(range(99))"),
    case("x = R.random()", top="R = np.random.default_rng(0)"),
    case("x = f()", top="def f(seen=[]): seen.append(1); return len(seen)"),
    case("f.n += 1; x = f.n", top="def f(): pass\nf.n = 0"),
    case("f().append(1); x = len(f())", top="f = functools.cache(lambda: [])"),
    case(
        "x = f()", top="def g(n=0):\n  def f(): nonlocal n; n += 1; return n\n  return f\nf = g()"
    ),
    case("S.n += 1; x = S.n", top="class S: n = 0"),
    case("Env.n += 1; x = Env.n", members="n = 0"),
    case("type(self).n += 1; x = self.n", members="n = 0"),
    case("self.__class__.n += 1; x = self.n", members="n = 0"),
    case("c = Env; c.n += 1; x = self.n", members="n = 0"),
    case("setattr(Env, 'n', self.n + 1); x = self.n", members="n = 0"),
    case("x = self.f()", members="n = 0\n    @classmethod\n    def f(c): c.n += 1; return c.n"),
    case("self.seen.append(1); x = len(self.seen)", members="seen = []"),
    case("globals()['N'] += 1; x = N", top="N = 0"),
    case("x = math.n = getattr(math, 'n', 0) + 1"),
    case("x = len(os.environ.get('N', '')); os.environ['N'] = 'n' * (x + 1)"),
    case("x = np.random.rand()", top="np.random.seed(3)"),
    case("x = np.random.rand()", make="np.random.seed(4); return Env()"),
    case("x = rand()", top="from numpy.random import rand, seed; seed(3)"),
    case("x = self.given.rand()", make="np.random.seed(4); return Env(np.random)"),
    case("from random import random as r; x = r()", make="random.seed(4); return Env()"),
    case("import numpy.random as r; x = r.rand()", top="np.random.seed(3)"),
    case("x = self.action_space.sample()", members="action_space.seed(1)"),
    case("self.given.append(1); x = len(self.given)", top="L = []", make="return Env(L)"),
    case("x = self.given", top="L = set()", make="L.add(id(e := Env())); e.given = 1; return e"),
    case("x = N", top="N = 0", make="global N; N = 1; return Env()"),
    case(
        top="L = []\ndef f(o): L.append(1); return o + len(L)",
        make="return gym.wrappers.TransformObservation(Env(), f, None)",
    ),
    case(
        top="N = 0\nclass W(gym.RewardWrapper):\n  def reward(s, r): global N; N += 1; return N",
        members="metadata = {'render_modes': [], 'shares_process': True}",
        make="return W(Env())",
    ),
]

PLAIN = [
    case("self.t += 1; self.log.append(action); x = self.t + len(self.log)"),
    case("x = self.np_random.random() + math.sin(np.pi) + np.linalg.norm(np.r_[1, 2])"),
    case(
        "x = self.given.random()",
        make="return Env(random.Random(np.random.default_rng(1).random()))",
    ),
    case("self.n += K[0]; x = f(self.n)", top="K = (1, 'a')\nf = lambda n: n * 2", members="n = 0"),
    case("setattr(self, 't', 3); x = self.p", members="p = property(lambda self: self.t)"),
    case(
        "LOG.debug('x'); x = A[0]",
        top="LOG = logging.getLogger('e')\nA = np.ones(2); A.flags.writeable = False",
    ),
    case(
        "x = M.A.value + P(1).a",
        top="class M(enum.IntEnum): A = 1\nclass P(typing.NamedTuple): a: int",
    ),
    case(
        "self.given.n += 1; x = self.given.n",
        top="@dataclasses.dataclass\nclass S:\n  n: int = 0\n  l: list = dataclasses.field(default_factory=list)",
        make="return Env(S())",
    ),
    case("x = self.given", top="SETTINGS = {'given': 2}", make="return Env(**SETTINGS)"),
    case("import math as m; x = m.e", make="return gym.wrappers.TimeLimit(Env(), 2)"),
    case(
        "x = T[0]", top="T = [1]", members="metadata = {'render_modes': [], 'shares_process': True}"
    ),
    case(
        "x = T[0]",
        top="T = [1]",
        make="e = gym.Wrapper(Env()); e.metadata = {'shares_process': True}; return e",
    ),
]


def play(envs):
    envs.reset(seed=0)
    results = [np.ravel(x) for _ in range(4) for x in envs.step(np.zeros(4, int))[:2]]
    envs.close()
    return np.array(results).tolist()


@pytest.fixture(autouse=True)
def unseeded_afterwards():
    yield
    np.random.set_bit_generator(np.random.MT19937())


@pytest.mark.parametrize(
    ("parts", "workers"),
    [
        pytest.param(*x.values, workers, id=x.id)
        for cases, workers in ((STATEFUL, 4), (PLAIN, 1))
        for x in cases
    ],
)
def test_results_are_gymnasiums_and_only_plain_envs_share(engine, users_module, parts, workers):
    factories = [users_module(**parts).make] * 4
    envs = engine(factories, _cores=1)
    assert envs.num_workers == len({process.pid for process in envs.processes}) == workers
    assert play(envs) == play(gym.vector.AsyncVectorEnv(factories, False, context="fork"))


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"step": "x = ctypes.c_int(1).value", "top": "import ctypes"}, "it uses ctypes"),
        ({"step": "import not_imported_yet as m; x = m.f()"}, "it uses not_imported_yet"),
        ({"members": "metadata = {'render_modes': [], 'shares_process': False}"}, "declares"),
        ({"top": "import lz4.block", "make": "return Env(lz4.block.compress)"}, "native code"),
    ],
)
def test_what_the_rule_cannot_follow_is_a_doubt(users_module, parts, reason):
    make = users_module(**parts).make
    assert reason in next(SharingRule().doubts(make(), make))


def test_what_a_lambda_holds_is_each_envs_own_and_they_still_share(engine, users_module):
    kind, held = users_module("self.given.append(1); x = len(self.given)").Env, []
    envs = engine([lambda: kind(held)] * 4, _cores=1)
    assert envs.num_workers == 1 and play(envs)[-2] == [4] * 4


@pytest.mark.parametrize(
    "name",
    ["CartPole-v1", "FrozenLake-v1", "Hopper-v5", "ale_py:ALE/Pong-v5", "LunarLander-v3"],
)
def test_covered_packages_share_and_give_gymnasiums_results(engine, name):
    if name == "LunarLander-v3" and not find_spec("Box2D"):
        pytest.skip("Box2D has no wheel for this Python")

    def make():
        return gym.wrappers.RecordEpisodeStatistics(gym.make(name))

    ours, theirs = engine([make] * 3, _cores=1), gym.vector.SyncVectorEnv([make] * 3)
    assert ours.num_workers == 1
    assert np.array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    for _ in range(30):
        actions = theirs.action_space.sample()
        assert np.array_equal(ours.step(actions)[0], theirs.step(actions)[0])


@pytest.mark.parametrize("family", ["atari-v1", "mujoco-v1", "classic-v1", "dummy-v1", "probe-v1"])
def test_our_families_share(family):
    with make_vec(family, 2, _cores=1) as envs:
        assert envs.num_workers == 1


def test_a_patch_with_state_on_a_covered_class_is_found(engine, monkeypatch):
    calls, step = [], gym.wrappers.TimeLimit.step
    monkeypatch.setattr(gym.wrappers.TimeLimit, "step", lambda *x: calls.append(1) or step(*x))
    assert engine([partial(gym.make, "CartPole-v1")] * 2, _cores=1).num_workers == 2


def test_each_env_is_built_once_and_one_line_says_why_they_are_apart(engine, logs):
    def make(k):
        with Path("built").open("a") as file:
            file.write(f"{k} ")
        return InGlobal()

    envs = engine([partial(make, k) for k in range(7)], _cores=2)
    assert sorted(Path("built").read_text().split()) == [*"0123456"]
    assert len({*envs.call("pid")}) == 7
    (line,) = logs
    assert "WORLD, a changeable dict" in line and "shares_process" in line


def test_what_the_first_env_imports_is_imported_once_for_the_further_workers():
    body = """
        import sys
        from tests.awkward import InGlobal
        def make():
            env = InGlobal()
            env.had = "scipy.special" in sys.modules
            __import__("scipy.special")
            return env
        with AsyncVectorEnvWithSkipping([make] * 4, _cores=1) as envs:
            print(*envs.get_attr("had"))
    """
    assert output_of(body) == ["False", "True", "True", "True"]


def test_among_mixed_envs_only_the_doubtful_ones_worker_is_split(engine):
    envs = engine([Counter, Counter, Counter, Counter, InGlobal, InGlobal], _cores=2)
    pids = envs.call("pid")
    assert len({*pids[:3]}) == 1 and len({*pids}) == 4
    envs.reset(seed=0)
    assert envs.step([9] * 6)[0][:, 2].tolist() == [9, 9, 9, 9, 1, 1]


def test_processes_that_cannot_fit_are_refused_before_they_start(engine, monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 50e6)
    with pytest.raises(ConfigError, match=r"200 envs in 201 processes.*WORLD.*shares_process"):
        engine([InGlobal] * 200, _cores=2)


def test_max_concurrency_holds_for_envs_that_are_apart(engine, gate):
    class Held(InGlobal):
        def step(self, action):
            Path(f"began-{os.getpid()}").touch()
            Gate(gate.path).wait()
            return super().step(action)

    envs = engine([Held] * 3, max_concurrency=1)
    envs.reset()
    envs.send([0] * 3)
    gate.await_arrival()
    until(lambda: Path("/proc/locks").read_text().count("->") >= 2)  # the others wait for it
    assert len([*Path().glob("began-*")]) == 1
    gate.open()
    assert envs.recv().observations[:, 2].tolist() == [1] * 3


def test_envs_that_nobody_has_seeded_draw_apart_and_follow_the_seed_of_reset(engine, users_module):
    factories = [users_module("x = np.random.rand() + random.random()").make] * 4
    np.random.set_bit_generator(np.random.MT19937())
    first, second = (play(engine(factories)) for _ in range(2))
    assert first == second and len({*first[0]}) == 4


def test_make_vec_the_sb3_adapter_and_the_command_keep_them_apart(run):
    Path("world.py").write_text(
        MODULE.format(top="N = 0", members="", step="global N; N += 1; x = N", make="return Env()")
    )
    body = """
        import world
        from plugrl_async import make_vec
        from plugrl_async.sb3 import AsyncVecEnv
        gym.register("World-v0", "world:make")
        with make_vec("World-v0", 5) as envs:
            envs.reset()
            print(envs.step([0] * 5)[0].max())
        envs = AsyncVecEnv([world.make] * 5)
        envs.reset()
        print(envs.step([0] * 5)[0].max())
    """
    assert output_of(body) == ["1.0", "1.0"]
    words = "--num-envs 5 --num-steps 20 --num-procs 2 --env.max-episode-steps 3 --dataset d-v0"
    run("gym-v1", "--env.factory", "world.py:make", *words.split())
    dataset = open_dataset("d-v0")
    for episode, about in zip(dataset, dataset.storage.get_episode_metadata(range(len(dataset)))):
        counts = episode.observations[1:, 0] - about["first_step"]
        assert counts.tolist() == [1, 2, 3][: len(episode)]


def test_envs_that_render_are_apart_where_a_worker_cannot_keep_their_contexts(engine, monkeypatch):
    def processes(**options):
        # A fork has the patch. It is not the default once an earlier test has started OpenGL.
        envs = engine([partial(Counter, **options)] * 5, _cores=2, context="fork")
        return len(set(envs.call("pid")))

    monkeypatch.setattr("plugrl_async.vector.workers.gl.GLContexts.can_restore", False)
    assert (processes(), processes(render_mode="rgb_array")) == (2, 5)
