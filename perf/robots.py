"""robomimic at two values of skip: `python -m perf.robots`, in the robomimic venv."""

from functools import partial

from perf.contestants import drive
from perf.harness import Contestant, compete, ratio, save
from plugrl_async import AsyncVectorEnvWithSkipping
from plugrl_async.envs import Spot
from plugrl_async.envs.robots.robomimic import Robomimic


def lift(skip):
    family = Robomimic(name="lift", agentview_image_size=(96, 96), horizon=20)
    fns = [partial(family.make, Spot(index)) for index in range(4)]
    yield from drive(AsyncVectorEnvWithSkipping(fns, skip=skip))


if __name__ == "__main__":
    entries = {f"skip {skip}": partial(Contestant, "robots:lift", skip=skip) for skip in (0, 0.25)}
    results = compete(entries, 5.0, 3)
    save("robomimic", {**results, "ratios": [ratio(results, "skip 0.25", "skip 0")]})
