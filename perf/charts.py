"""Draw perf/results into docs/images: `python -m perf.charts`."""

import json

import numpy as np
from matplotlib.figure import Figure

from perf.harness import RESULTS, ROOT
from perf.learning import ARMS, CONTROL, GYMNASIUM, PLAIN, TASKS


def load(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


PANELS = {
    "main_job": "atari-v1 (Breakout), 256 envs",
    "mujoco": "mujoco-v1 (HalfCheetah), 256 envs",
    "stragglers": "Any env: 1% of steps wait 50 ms",
    "halfcheetah": "Any env: gym.make of HalfCheetah-v5",
    "atari": "Any env: our Breakout in each engine",
    "cartpole": "Any env: CartPole-v1",
}
OURS = ("ours", "main job", "engine", "make_vec", "streamed")


def peers(figure):
    for axes, (name, title) in zip(figure.subplots(3, 2).flat, PANELS.items()):
        best = {}
        for label, found in load(name).items():
            if "rates" in found and not label.startswith(("Hopper", "Ant")):
                label = label.removeprefix("HalfCheetah-v5, ")
                peer = "PufferLib" if label.startswith("Puffer") else label
                best[peer] = max(best.get(peer, found), found, key=lambda entry: entry["rate"])
        labels = sorted(best, key=lambda label: best[label]["rate"])
        middle = np.array([best[label]["rate"] for label in labels])
        quartiles = np.array([np.percentile(best[label]["rates"], [25, 75]) for label in labels]).T
        colours = [
            "#2563eb" if label.startswith(OURS) else "#d0d5dd" if label == "limit" else "#667085"
            for label in labels
        ]
        axes.barh(labels, middle, xerr=np.abs(quartiles - middle), color=colours)
        axes.set(title=title, xlabel="env steps per second (median, quartiles)")
        axes.locator_params(axis="x", nbins=5)


def skips(figure):
    by_env = {}
    for label, found in load("skips").items():
        if "rates" in found:
            env, skip = label.split(", skip ")
            by_env.setdefault(env, {})[skip] = found
    keys = {
        "rate": "env steps per second",
        "call_median_ms": "median call (ms)",
        "call_p99_ms": "99th percentile call (ms)",
    }
    for axes, (key, label) in zip(figure.subplots(1, 3), keys.items()):
        for env, found in by_env.items():
            *fixed, auto = (point[key] for point in found.values())
            (line,) = axes.plot(list(found)[:-1], fixed, "o-", label=env)
            axes.plot(["auto"], [auto], "D", color=line.get_color())
        axes.set(xlabel="skip", ylabel=label, yscale="linear" if key == "rate" else "log")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=6)


def learning(figure):
    curves = load("learning")["curves"]
    for task, (by_steps, by_time) in zip(TASKS, figure.subplots(2, 3).T):
        for number, arm in enumerate(ARMS):
            seeds = [np.array(x) for k, x in curves.items() if k.startswith(f"{task}, {arm}, ")]
            for k, (steps, seconds, returns) in enumerate(x.T for x in seeds):
                style = {"color": f"C{number}", "label": None if k else arm, "linewidth": 1.2}
                if arm != GYMNASIUM:  # it has the returns of skip 0
                    by_steps.plot(steps / 1e6, returns, **style)
                if arm not in (PLAIN, CONTROL):
                    by_time.plot(seconds, returns, **style)
        by_steps.set(title=task, xlabel="million env steps", ylabel="mean of the last 100 returns")
        by_time.set(xlabel="seconds", ylabel="mean of the last 100 returns")
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    named = {arm: lines[arm] for arm in ARMS if arm in lines}
    figure.legend(named.values(), named, loc="outside upper center", ncols=5)


if __name__ == "__main__":
    (images := ROOT / "docs" / "images").mkdir(exist_ok=True)
    for draw, size in ((peers, (13, 9)), (skips, (11, 3.6)), (learning, (13, 7))):
        figure = Figure(figsize=size, layout="constrained")
        draw(figure)
        figure.savefig(images / f"{draw.__name__}.png", dpi=90)
