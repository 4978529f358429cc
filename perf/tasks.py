"""Every tuned MuJoCo task against Gymnasium's own env, both in our engine."""

from perf.harness import compete, entry, ratio

NAMES = (
    *("Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "InvertedDoublePendulum"),
    *("InvertedPendulum", "Pusher", "Reacher", "Swimmer", "Walker2d"),
)
TASKS = [f"{name}-v{version}" for version in (5, 4) for name in NAMES]
TASKS.remove("Pusher-v4")  # Gymnasium refuses it with MuJoCo 3
RANDOMIZED = ("body_mass=0.8:1.2", "geom_friction=0.8:1.2", "actuator_gear=0.8:1.2")
ENVS = 64


def _tuned(name, **options):
    return entry("family", name="mujoco-v1", num_envs=ENVS, env_kwargs={"name": name, **options})


def tasks(names=TASKS):
    results, ratios = {}, []
    for name in names:
        entries = {
            f"{name}, tuned": _tuned(name),
            f"{name}, gym.make": entry("family", name=name, num_envs=ENVS),
        }
        if name.endswith("-v5"):
            entries[f"{name}, randomized"] = _tuned(name, randomize=RANDOMIZED)
        results |= compete(entries, 0.25, 9)
        tuned, plain, *randomized = entries
        ratios += [ratio(results, tuned, plain), *(ratio(results, x, tuned) for x in randomized)]
    return results, ratios
