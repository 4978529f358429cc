"""The engine's own overhead, against bare loops. These suites need no peer.

Each takes its number of rounds, so that `quick` can run them all in about three minutes.
"""

import shutil
import tempfile
from functools import partial

from perf.harness import ROOT, compete, entry, ratio

SAME_STEP = {"autoreset_mode": "SameStep"}  # as the bare loops reset
PARENT_CALL, PARENT_ROW = "parent_us_per_call", "parent_us_per_row"


def _beside_the_barrier(rounds, workers):
    work = {"env": "CartPole-v1", "num_envs": 64, "num_workers": workers}
    skips = {f"skip {s}": entry("ours", **work, **SAME_STEP, skip=s) for s in (0, 0.1)}
    results = compete({"barrier": entry("barrier", **work), **skips}, 0.25, rounds)
    keys = ("rate", PARENT_CALL)
    return results, [ratio(results, name, "barrier", key=key) for key in keys for name in skips]


def barrier(rounds=41):
    return _beside_the_barrier(rounds, None)


def many_workers(rounds=31):
    return _beside_the_barrier(rounds, 24)


def apart(rounds=41):
    """Envs that need a process each, with default arguments on both sides."""
    work = {"env": "apart:CartPole-v1", "num_envs": 32}
    entries = {"ours": entry("ours", **work), "Gymnasium": entry("gymnasium", **work, kind="Async")}
    entries["barrier"] = entry("barrier", **work, num_workers=32)
    results = compete(entries, 0.4, rounds)
    print("  MB (PSS):", {name: round(found["pss_mb"]) for name, found in results.items()})
    return results, [ratio(results, name, "Gymnasium") for name in ("ours", "barrier")]


def kernels(rounds=41):
    """The package as an install without a C compiler leaves it, and the path of other systems."""
    ours = partial(entry, "ours", env="CartPole-v1", num_envs=64, **SAME_STEP)
    with tempfile.TemporaryDirectory() as scratch:
        compiled = shutil.ignore_patterns("*.so")
        shutil.copytree(ROOT / "src" / "plugrl_async", f"{scratch}/plugrl_async", ignore=compiled)
        others = {
            "no compiler": ours(prefix=["env", f"PYTHONPATH={scratch}:{ROOT}"]),
            "portable": ours(prefix=["env", "PLUGRL_ASYNC_PORTABLE=1"]),
        }
        results = compete({"kernels": ours()} | others, 0.25, rounds)
    keys = ("rate", PARENT_CALL)
    return results, [ratio(results, name, "kernels", key=key) for name in others for key in keys]


def limits(rounds=81):
    """The rounds span minutes, because these ratios follow the machine's slow and fast spells."""
    entries = {}
    for env, bare in (("HalfCheetah-v5", "HalfCheetah-v5"), ("stragglers", "no-waits")):
        entries[env] = entry("ours", env=env, num_envs=64, skip=0.1)
        entries[f"limit, {env}"] = entry("limit", env=bare, num_envs=64)
    results, names = compete(entries, 0.8, rounds), list(entries)
    return results, [ratio(results, *names[k : k + 2]) for k in (0, 2)]


def infos(rounds=21):
    entries = {
        f"{name}, skip {skip}": entry("ours", env=env, num_envs=1024, skip=skip)
        for skip in (0, 0.1)
        for name, env in (("nested infos", "informative"), ("no infos", "CartPole-v1"))
    }
    results, names = compete(entries, 0.4, rounds), list(entries)
    return results, [ratio(results, *names[k : k + 2], key=PARENT_ROW) for k in (0, 2)]


def halves(rounds=31):
    results, ratios = {}, []
    for env in ("CartPole-v1", "HalfCheetah-v5"):
        work = {"env": env, "num_envs": 64}
        entries = {
            f"{env}, step": entry("ours", **work),
            f"{env}, first half to finish": entry("ours_halves", **work),
            f"{env}, fixed halves": entry("ours_halves", **work, fixed=True),
        }
        results |= compete(entries, 0.25, rounds)
        step, *others = entries
        ratios += [ratio(results, name, step) for name in others]
    return results, ratios


SUITES = (barrier, many_workers, apart, kernels, limits, infos, halves)


def quick():
    for suite in SUITES:
        print(suite.__name__, flush=True)
        suite(rounds=11)
