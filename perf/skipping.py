"""What `skip` gains on each kind of slowness, and what `auto` and `Stream` cost."""

import statistics

from perf.harness import compete, entry, ratio

SHARES = (0, 0.05, 0.1, 0.25, 0.5, 1)
SIZE = 64
# For each workload: the seconds that are measured, and before that, enough for its waits to begin.
ROUNDS = dict.fromkeys(
    ("stragglers", "cpu-stalls", "slow-resets", "log-normal", "one-slow"), (1.2, 0.2)
) | {"2 s resets": (3.0, 2.0)}


def skips():
    results, ratios = {}, []
    for env, (seconds, warm_up) in ROUNDS.items():
        entries = {
            f"{env}, skip {skip}": entry("ours", env=env, num_envs=SIZE, skip=skip, warm_up=warm_up)
            for skip in (*SHARES, "auto")
        }
        results |= compete(entries, seconds, 7)
        *fixed, auto = entries
        ratios.append(ratio(results, auto, *fixed))
    return results, ratios


def calm():
    """Envs without stragglers. In same-step mode, every row that is not masked is a step."""
    results, ratios, masked = {}, [], {}
    for env in ("CartPole-v1", "HalfCheetah-v5", "no-waits", "atari"):
        work = {"env": env, "num_envs": SIZE, "autoreset_mode": "SameStep"}
        entries = {f"{env}, skip {s}": entry("ours", **work, skip=s) for s in ("auto", 0)}
        results |= compete(entries, 0.4, 41)
        ratios.append(ratio(results, *entries))
        rows = results[f"{env}, skip auto"]["rounds"]["rows_per_call"]
        masked[env] = 1 - statistics.fmean(rows) / SIZE
        print(f"  masked: {masked[env]:.2%}", flush=True)
    return results | {"facts": {"masked_share": masked}}, ratios


def stream():
    results, ratios, env = {}, [], "HalfCheetah-v5"
    for skip in (0, 0.1):
        work = {"num_envs": SIZE, "skip": skip}
        entries = {
            f"gym.make, Stream, skip {skip}": entry("streamed_steps", env=env, **work),
            f"gym.make, step, skip {skip}": entry("ours", env=env, **work),
            f"mujoco-v1, Stream, skip {skip}": entry("streamed_steps", env=env, tuned=True, **work),
            f"mujoco-v1, step, skip {skip}": entry(
                "family", name="mujoco-v1", env_kwargs={"name": env}, **work
            ),
        }
        results |= compete(entries, 0.3, 41)
        ratios += [ratio(results, *list(entries)[k : k + 2]) for k in (0, 2)]
    return results, ratios


SUITES = (skips, calm, stream)
