"""The training examples learn."""

import runpy
import sys

from examples import dqn, recurrent_ppo
from examples.ppo import Args, train
from plugrl_async import make_vec
from tests.conftest import ROOT, logged, summary_of


def test_the_ppo_example_learns():
    with make_vec("CartPole-v1", 16, skip=0.25) as envs:
        assert any(mean_return > 60 for _, _, mean_return in train(envs, Args(total_steps=40_000)))


def test_the_served_example_learns(spawn):
    example = ROOT / "examples/served_ppo.py"
    server = spawn("serve-policy", "--port", 0, "--agent", f"{example}:PPO")
    port = logged(server, r"ws://127.0.0.1:(\d+)")[1]
    summary = summary_of(
        spawn("classic-v1", "--num-envs", 64, "--skip", 0.1, "--server-port", port, "--json")
    )
    assert (
        summary["reason"] == "server stopped"
        and summary["recent_return"] > 60
        and server.wait(30) == 0
    )


def test_the_recurrent_example_learns_what_needs_memory():
    """Without velocities, a policy that has no memory stays below a return of 50."""
    args = recurrent_ppo.Args()
    with recurrent_ppo.make_envs(args) as envs:
        assert any(mean_return > 70 for _, mean_return in recurrent_ppo.train(envs, args))


def test_the_dqn_example_learns():
    with make_vec("CartPole-v1", 16, skip=0.25) as envs:
        assert any(mean_return > 80 for _, mean_return in dqn.train(envs, dqn.Args()))


def test_the_sb3_example_learns(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["sb3_ppo.py", "--total-steps", "12000"])
    model = runpy.run_path(str(ROOT / "examples/sb3_ppo.py"), run_name="__main__")["model"]
    assert sum(episode["r"] for episode in model.ep_info_buffer) / 100 > 35
