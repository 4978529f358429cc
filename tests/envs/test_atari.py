"""atari-v1 against the same preprocessing made of plain wrappers."""

import json
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from subprocess import check_output
from typing import get_args

import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import trim_mean
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from plugrl_async import make_vec
from plugrl_async.cli.parse import parse
from plugrl_async.envs import Spot, configure_family
from plugrl_async.envs.atari import env as atari_env
from plugrl_async.envs.atari import frames as atari_frames
from plugrl_async.envs.atari import starts
from plugrl_async.envs.atari.emulator import quick_loader
from plugrl_async.envs.atari.family import Atari
from plugrl_async.envs.atari.protocols import PRESETS, Cartridge
from plugrl_async.errors import ConfigError
from plugrl_async.runner.scores import across_tasks
from tests.atari_reference import gymnasium_env, reference_env, sb3_env
from tests.conftest import summary_of
from tests.plain_server import PlainServer, pack, unpack
from tests.toys import noop

BREAKOUT, PACMAN, PONG = (f"{game}NoFrameskip-v4" for game in ("Breakout", "MsPacman", "Pong"))


@pytest.fixture(params=["kernel"])
def kernel(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(atari_frames, "kernel_agrees", lambda *_: False)
    elif atari_frames.kernel is None:
        pytest.skip("installed without a compiler")
    return request.param == "kernel"


@pytest.fixture
def restores(monkeypatch):
    """For each game that could start from a stored state, whether it did."""
    found, restore = [], starts.Starts.restore
    monkeypatch.setattr(
        starts.Starts, "restore", lambda *args: found.append(restore(*args)) or found[-1]
    )
    return found


def assert_same_play(ours, plain, steps, ends=1):
    assert (ours.observation_space, ours.action_space) == (
        plain.observation_space,
        plain.action_space,
    )
    assert (ours.reset(seed=7)[0] == plain.reset(seed=7)[0]).all()
    for action in np.random.default_rng(0).integers(ours.action_space.n, size=steps):
        (obs, *outcome, _), (expected, *expected_outcome, _) = ours.step(action), plain.step(action)
        assert (obs == expected).all() and outcome == expected_outcome
        if any(outcome[1:]):
            ends -= 1
            assert (ours.reset()[0] == plain.reset()[0]).all()
    assert ends <= 0


@pytest.mark.parametrize(
    ("name", "steps", "max_frames", "kernel", "stored"),
    [
        (BREAKOUT, 600, 108_000, "kernel", True),
        (BREAKOUT, 250, 300, "plain", True),
        (PACMAN, 300, 501, "kernel", True),  # no FIRE; truncated in mid-skip
        ("RiverraidNoFrameskip-v4", 250, 400, "kernel", False),  # the whole screen scrolls
        ("AirRaidNoFrameskip-v4", 150, 202, "kernel", None),  # PAL colours, a taller screen
        ("ALE/Breakout-v5", 600, 108_000, "kernel", True),  # sticky actions
    ],
    indirect=["kernel"],
)
def test_plugrl_equals_its_plain_wrappers(name, steps, max_frames, kernel, stored, restores):
    ours = Atari(name=name, max_frames=max_frames).make(Spot())
    assert_same_play(ours, reference_env(name, max_num_frames_per_episode=max_frames), steps, 2)
    assert isinstance(ours._frames, atari_frames.KernelFrames) == kernel
    assert stored is None or set(restores) == ({True} if stored else set())


@pytest.mark.parametrize(
    ("name", "options", "theirs", "kernel"),
    [
        (BREAKOUT, {}, {}, "kernel"),
        ("ALE/Pong-v5", {"max_frames": 203}, {"max_num_frames_per_episode": 203}, "kernel"),
        (PACMAN, {"max_frames": 330}, {"max_num_frames_per_episode": 330}, "plain"),
        (
            "SeaquestNoFrameskip-v4",
            {"max_frames": 200, "screen_size": 64, "frame_stack": 2, "stack_padding": "zero"},
            {"max_num_frames_per_episode": 200, "preprocessing": {"screen_size": 64}}
            | {"stack": 2, "padding": "zero"},
            "kernel",
        ),
        (
            BREAKOUT,
            {"max_frames": 90, "frame_skip": 1, "noop_max": 3, "sticky_actions": 0.5},
            {"max_num_frames_per_episode": 90, "repeat_action_probability": 0.5}
            | {"preprocessing": {"frame_skip": 1, "noop_max": 3}},
            "kernel",
        ),
        (
            BREAKOUT,
            {"protocol": "machado"},
            {"max_num_frames_per_episode": 18_000, "repeat_action_probability": 0.25}
            | {"full_action_space": True, "preprocessing": {"frame_skip": 5, "noop_max": 0}},
            "kernel",
        ),
    ],
    indirect=["kernel"],
)
def test_gymnasium_equals_its_wrappers(name, options, theirs, kernel):
    ours = Atari(name=name, **{"protocol": "gymnasium", **options}).make(Spot())
    assert_same_play(ours, gymnasium_env(name, **theirs), 500, 2)
    assert isinstance(ours._frames, atari_frames.KernelFrames) == kernel


@pytest.mark.parametrize(
    ("name", "options", "wrapping", "kernel"),
    [
        ("SpaceInvadersNoFrameskip-v4", {}, {}, "kernel"),
        (PACMAN, {}, {}, "plain"),
        (
            BREAKOUT,
            {"episodic_life": False, "clip_rewards": False, "noop_max": 0, "screen_size": 100},
            {
                "terminal_on_life_loss": False,
                "clip_reward": False,
                "noop_max": 0,
                "screen_size": 100,
            },
            "kernel",
        ),
    ],
    indirect=["kernel"],
)
def test_sb3_equals_its_wrapper_and_frame_stack(name, options, wrapping, kernel):
    ours = Atari(name=name, protocol="sb3", max_frames=700, **options).make(Spot())
    plain = DummyVecEnv([partial(sb3_env, name, wrapping, max_num_frames_per_episode=700)])
    plain = VecTransposeImage(VecFrameStack(plain, 4))  # as SB3's algorithms do
    plain.seed(3)
    assert (ours.reset(seed=3)[0] == plain.reset()[0]).all()
    assert isinstance(ours._frames, atari_frames.KernelFrames) == kernel
    rewards, scores = [], []
    for action in np.random.default_rng(0).integers(ours.action_space.n, size=450):
        obs, reward, terminated, truncated, info = ours.step(action)
        (expected,), *outcome, (their_info,) = plain.step([action])
        assert [reward, terminated or truncated] == outcome
        if terminated or truncated:
            assert (obs == their_info["terminal_observation"]).all()
            obs = ours.reset()[0]
        assert (obs == expected).all()
        rewards.append(reward), scores.append(info.get("game_score", 0))
    assert max(rewards) == 1 and (name == BREAKOUT or sum(scores) > 2 * sum(rewards))


@pytest.mark.parametrize(
    ("name", "protocol", "reference"),
    [(BREAKOUT, "plugrl", reference_env), (PACMAN, "gymnasium", gymnasium_env)],
)
def test_a_large_run_starts_its_first_games_from_stored_states(name, protocol, reference, restores):
    ours = Atari(name=name, protocol=protocol).make(Spot(total=256))
    assert_same_play(ours, reference(name), 60, 0)
    assert restores == [True]


def test_our_quick_loads_leave_colour_averaging_to_other_emulators():
    script = """
import ale_py, zlib
{}
ale = ale_py.ALEInterface()
ale.setBool("color_averaging", True), ale.setInt("random_seed", 0)
ale.loadROM(ale_py.roms.get_rom_path("ms_pacman"))
[ale.act(0) for _ in range(9)]
print(zlib.crc32(ale.getScreen()), ale.getScreen().any())"""
    ours = "from plugrl_async.envs.atari.emulator import *\n"
    ours += "load(make_emulator(0.0, 0), Cartridge('pong')); assert quick_loader()"
    if quick_loader() is None:
        pytest.skip("installed without a compiler, or not on Linux")
    alone, beside = (check_output([sys.executable, "-c", script.format(x)]) for x in ("", ours))
    assert alone == beside and b"True" in alone


def test_a_stored_start_is_that_of_every_value_of_the_timer():
    assert starts.find(Cartridge("breakout"), PRESETS["plugrl"], trials=150)
    assert starts.find(Cartridge("beam_rider"), PRESETS["plugrl"]) is None


def test_the_rom_loads_once_and_a_seed_starts_over(monkeypatch):
    loads = []
    original = atari_env.AtariEnv._load
    monkeypatch.setattr(atari_env.AtariEnv, "_load", lambda *args: loads.append(original(*args)))
    env = Atari().make(Spot())

    def game():
        frames, rewards = [env.reset(seed=1)[0]], []
        for action in np.random.default_rng(3).integers(4, size=5000):
            obs, reward, terminated, _, info = env.step(action)
            frames.append(obs), rewards.append(reward)
            if "game_score" in info:
                assert info["game_score"] == sum(rewards) and info["lives"] == 0
                env.reset()
                return np.array(frames)
            if terminated:
                env.reset()

    assert (game() == game()).all() and len(loads) == 1
    with pytest.raises(ValueError, match="outside"):
        env.step(-1)


@pytest.mark.parametrize("frames_left", [2, 6, 10])
def test_a_game_that_ends_inside_a_reset_is_scored_once(frames_left):
    def lives(max_frames):
        env = Atari(name=PACMAN, max_frames=max_frames).make(Spot())
        env.reset(seed=0)
        while True:
            *_, terminated, truncated, info = env.step(3)
            if terminated or truncated:
                yield env.ale.getEpisodeFrameNumber(), env.game_score, info.get("game_score")
                env.reset()

    frame, score, _ = next(lives(108_000))
    first, second = islice(lives(frame + frames_left), 2)
    assert score > 0 and (first[2], second[2]) == (None, score)


@pytest.mark.parametrize("protocol", ["sb3", "plugrl"])
def test_what_a_server_logs_and_a_sample_shows(protocol, spawn):
    class Logging(PlainServer):
        steps, logged = 0, []

        def _converse(self, link, _):
            link.send(pack({"message_type": "metadata", "data": {}}))
            while not any(lives == 3 for lives, *_ in self.logged):
                link.recv()
                link.send(pack({"message_type": "action", "data": {"action": np.full((1, 1), 3)}}))
                data, self.steps = unpack(link.recv())["data"], self.steps + 1
                if data["terminated"][0]:
                    totals = [data["info"]["episode"][key][0] for key in ("r", "l", "mask")]
                    self.logged.append((len(self.logged) + 1, self.steps, *totals))
            link.close(1001, "plugrl-server-stop")

    with Logging() as server:
        job = f"atari-v1 --env.name {PACMAN} --env.protocol {protocol} --recorder.episode-freq 1"
        options = "--num-envs", 1, "--server-host", server.url, "--json"
        summary = summary_of(spawn(*job.split(), *options))
    _, steps, returns, lengths, masks = zip(*server.logged)
    score = summary["mean_return"]
    if protocol == "sb3":
        assert masks == (False, False, True) and (returns[2], lengths[2]) == (score, steps[2])
    else:
        assert all(masks) and (sum(returns), sum(lengths)) == (score, steps[2])
    (samples,) = Path(summary["run_dir"]).rglob("episode_metrics.jsonl")
    shown = [json.loads(line)["game_score"] for line in samples.read_text().splitlines()]
    assert score >= 50 and shown == [None, None, score]


def test_make_vec_writes_straight_into_rows_and_changes_nothing():
    options = {"protocol": "gymnasium", "max_episode_steps": 30}
    alone = gym.wrappers.TimeLimit(gymnasium_env(BREAKOUT), 30)
    with make_vec("atari-v1", 1, env_kwargs=options, autoreset_mode="SameStep") as envs:
        assert (envs.reset(seed=2)[0][0] == alone.reset(seed=2)[0]).all()
        for t in range(1, 80):
            (obs, *_, infos), (expected, *_, cut, _) = envs.step([1]), alone.step(1)
            assert cut == (t % 30 == 0)
            if cut:
                assert (infos["final_obs"][0] == expected).all()
                assert infos["final_info"]["_game_score"][0]
                expected = alone.reset()[0]
            assert (obs[0] == expected).all()


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"protocol": "dopamine"}, "no Atari protocol 'dopamine'"),
        ({"name": f"{PONG},Brekout"}, "Did you mean: BreakoutNoFrameskip-v4"),
        ({"name": []}, "no Atari game"),
        ({"sticky_actions": 25}, "a chance from 0 to 1, not 25"),
        ({"frame_stack": "4"}, "a whole number from 1 to 16"),
        ({"clip_rewards": "no"}, "true or false"),
        ({"name": "atari-5", "full_action_space": False}, "all 18 actions"),
        ({"name": "atari-57"}, "57 games need at least 57 envs"),
        ({"noops": 3}, "Did you mean: noop_max"),
    ],
)
def test_bad_options_are_named_before_any_worker_starts(options, says):
    with pytest.raises(ConfigError, match=says):
        make_vec("atari-v1", 8, env_kwargs=options)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", None),
        ("--env.fire-reset", True),
        ("--env.no-fire-reset --num-envs 2", False),
        ("--env.fire_reset false", False),
        ("--env.fire-reset=on", True),
        ("--config c.yaml", False),
        ("--config c.yaml --env.fire-reset", True),
    ],
)
def test_a_setting_is_a_flag_or_is_left_to_the_protocol(words, expected):
    Path("c.yaml").write_text(f"env:\n  fire_reset: no\n  name: [{PONG}, {PACMAN}]")
    family = parse(["atari-v1", *words.split()])[0].env
    assert family.fire_reset is expected
    assert family.name == ([PONG, PACMAN] if "config" in words else BREAKOUT)


def test_every_game_of_the_suites_is_installed():
    from ale_py import roms

    games = configure_family("atari-v1", {"name": "Atari57, atari-5"})._games()
    assert len(games) == 57 and {game.cartridge.rom for game in games} <= set(
        roms.get_all_rom_ids()
    )


def test_several_games_have_a_row_each_and_say_their_name(policy_server, spawn):
    texts = {}

    def policy(request):
        texts.update(zip(request.env_ids[request.mask], request.obs["text"][request.mask]))
        assert request.action_space.n == 18
        return noop(request)

    names = [PACMAN, PONG, "ALE/Tetris-v5"]
    job = "atari-v1 --env.protocol sb3 --env.max-frames 500 --num-envs 4 --num-steps 700 --json"
    process = spawn(*job.split(), "--env.name", *names, "--server-host", policy_server(policy))
    summary = json.loads(process.communicate()[0])
    assert [texts[k] for k in range(4)] == [*names, PACMAN]
    pacman, pong, tetris = (summary["tasks"][name] for name in names)
    assert pacman["mean_return"] >= 50 and pacman["mean_return"] % 5 == 0  # ten points a dot
    assert pong["normalized_score"] == pytest.approx(100 * (pong["mean_return"] + 20.7) / 35.3)
    assert tetris["scored_episodes"] and tetris["normalized_score"] is None
    median = (pacman["normalized_score"] + pong["normalized_score"]) / 2
    assert summary["across_tasks"]["median"] == pytest.approx(median)
    assert spawn("report", summary["run_dir"]).wait(60) == 0
    for text in (process.log, Path(summary["run_dir"], "report.html")):
        assert f"over 2 of 3 tasks: median {median:.1f}" in text.read_text()


def test_an_evaluation_of_atari_5_is_unclipped(run):
    job = "eval atari-v1 --env.name atari-5 --env.clip-rewards --env.max-episode-steps 150"
    table = run(*job.split(), "--num-envs", 5, "--num-episodes", 5, "--runner.seed", 0)[
        "evaluation"
    ]
    assert list(table["tasks"]) == ["BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert"]
    qbert = table["tasks"]["Qbert"]
    assert qbert["mean_return"] > 0 and qbert["mean_return"] % 25 == 0
    assert qbert["normalized_score"] == pytest.approx((qbert["mean_return"] - 163.9) / 132.911)
    assert table["across_tasks"]["tasks"] == 5


@pytest.mark.parametrize("count", [2, 5, 8, 57])
def test_the_interquartile_mean_is_scipys(count):
    scores = np.random.default_rng(count).lognormal(size=count)
    across = across_tasks({k: {"normalized_score": s} for k, s in enumerate(scores)})
    assert across["interquartile_mean"] == pytest.approx(trim_mean(scores, 0.25))
    assert across["median"] == pytest.approx(np.median(scores))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("FreewayNoFrameskip-v4", {"mode": 3, "difficulty": 1}),
        ("SpaceInvadersNoFrameskip-v4", {"mode": 9, "full_action_space": True}),
        (BREAKOUT, {"mode": 8, "difficulty": 1}),
    ],
)
@pytest.mark.parametrize("registered", [True, False])
def test_modes_and_action_sets_are_ales_own(name, settings, registered, monkeypatch):
    plain = gymnasium_env(name, **settings, max_num_frames_per_episode=300)
    if registered:
        kwargs = gym.spec(name).kwargs | settings | {"max_num_frames_per_episode": 300}
        spec = gym.envs.registration.EnvSpec("Own-v0", gym.spec(name).entry_point, kwargs=kwargs)
        monkeypatch.setitem(gym.registry, "Own-v0", spec)
    given = {"name": "Own-v0"} if registered else {"name": name, "max_frames": 300, **settings}
    ours = Atari(protocol="gymnasium", **given).make(Spot())
    assert ours.get_action_meanings() == plain.unwrapped.get_action_meanings()
    assert_same_play(ours, plain, 160, 2)


def test_a_mode_that_the_game_lacks_is_refused():
    with pytest.raises(ConfigError, match=r"mode of pong is one of \[0, 1\], not 7"):
        Atari(name=PONG, mode=7).check()


@pytest.mark.parametrize(("style", "side"), [("plugrl", 84), ("sb3", 64), ("gymnasium", 160)])
def test_the_kernel_redoes_every_pixel_that_a_change_reaches(kernel, style, side):
    rng, kept = np.random.default_rng(side), np.zeros((2, 210, 160), np.uint8)
    palette = rng.integers(1, 256, (256, 4)).astype(np.float32)
    frame, dirty = np.zeros((side, side), np.uint8), atari_frames._all_dirty(210, 160)
    taps = atari_frames._taps(160, side), atari_frames._taps(210, side)
    number = get_args(atari_frames.Style).index(style)
    for _ in range(100):
        for k in rng.integers(2, size=3):
            screen, (y, x) = kept[k].copy(), rng.integers(-4, (210, 160)).clip(0)
            screen[y : y + rng.integers(1, 9), x : x + rng.integers(1, 9)] = rng.integers(256)
            atari_frames.kernel.keep(screen, kept[k], dirty, palette)
        atari_frames.kernel.shrink(kept, dirty, palette, *taps, frame, number)
        pooled = atari_frames._look_up(palette, kept, style).max(axis=0)
        assert (frame == atari_frames.shrink(pooled, style, side)).all()
