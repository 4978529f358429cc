"""Say what a dataset holds, and verify it."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

from rich import filesize

from plugrl_async._base.spaces import Tree
from plugrl_async.datasets.folder import RUNS_KEY, format_of, policy_folders
from plugrl_async.datasets.opening import open_dataset
from plugrl_async.errors import StorageError
from plugrl_async.transitions.episodes import WHOLE

_MOST_PROBLEMS = 20


def inspect_dataset(path: Path, verify: bool) -> dict[str, Any]:
    """With `verify` it reads every step, and else only what is said of each episode."""
    if folders := policy_folders(path.expanduser()):
        parts = {name: inspect_dataset(folder, verify) for name, folder in folders.items()}
        return {"policies": parts, "problems": [x for p in parts.values() for x in p["problems"]]}
    storage = open_dataset(path).storage
    from plugrl_async.datasets.reader import Reader  # which needs the extra

    metadata, problems, damaged, unchecked = storage.metadata, [], 0, 0
    endings, envs, steps = Counter[str](), Counter[str](), 0
    returns: dict[str, list[float]] = {}  # by env: the count, sum, least and most of whole episodes
    agents: dict[str, list[int]] = {}  # by name: its lowest and highest version
    tree = Tree(storage.observation_space)
    for number in range(metadata["total_episodes"]):
        try:
            (about,) = storage.get_episode_metadata([number])
            if verify:
                _verify(about, next(iter(storage.get_episodes([number]))), tree)
                unchecked += not (isinstance(storage, Reader) and storage.has_checksum(number))
        except StorageError as error:
            problems += [str(error)] * ((damaged := damaged + 1) <= _MOST_PROBLEMS)
            continue
        ending, env = about.get("ending", "unknown"), about.get("env", "unknown")
        endings[ending], envs[env] = endings[ending] + 1, envs[env] + 1
        steps += about["total_steps"]
        if (agent := about.get("agent")) is not None:
            versions = [about["agent_version"], about["last_agent_version"], *agents.get(agent, ())]
            agents[agent] = [min(versions), max(versions)]
        is_whole = ending in (*WHOLE, "unknown") and "restored_at_step" not in about
        if is_whole and (x := about.get("rewards_sum")) is not None:
            count, total, least, most = returns.get(env, (0, 0.0, x, x))
            returns[env] = [count + 1, total + x, min(least, x), max(most, x)]
    if not damaged and steps != metadata["total_steps"]:
        problems.append(f"The episodes have {steps:,} steps, not {metadata['total_steps']:,}.")
    return {
        "format": format_of(metadata) or metadata["data_format"],
        "episodes": metadata["total_episodes"],
        "steps": metadata["total_steps"],
        "megabytes": metadata.get("dataset_size"),
        "observation_space": str(storage.observation_space),
        "action_space": str(storage.action_space),
        "endings": dict(endings),
        "envs": dict(envs),
        "returns": {k: {"mean": x[1] / x[0], "min": x[2], "max": x[3]} for k, x in returns.items()},
        "runs": list(metadata.get(RUNS_KEY, {}).values()),
        "agents": agents,
        "verified": verify and not problems,
        "damaged_episodes": damaged,
        "episodes_without_checksum": unchecked,
        "problems": problems,
    }


def _verify(about: dict[str, Any], episode: dict[str, Any], tree: Tree) -> None:
    steps, total = len(episode["rewards"]), float(episode["rewards"].sum())
    ends = episode["terminations"] | episode["truncations"]
    said = about.get("rewards_sum", total)
    rows = {len(leaf.pick(episode["observations"], "")) for leaf in tree.leaves}
    for holds, otherwise in (
        (
            steps == about["total_steps"] and rows == {steps + 1},
            "has another length than is listed",
        ),
        (math.isfinite(total), "has a reward that is NaN or infinite"),
        (
            math.isclose(total, said, rel_tol=1e-6, abs_tol=1e-6),
            "has another return than is listed",
        ),
        (ends[-1:].any() and not ends[:-1].any(), "does not end at its last step"),
    ):
        if not holds:
            raise StorageError(f"Episode {about['id']} {otherwise}.")


def describe_dataset(found: dict[str, Any]) -> str:
    if "policies" in found:
        parts = found["policies"].items()
        return "\n\n".join(f"{'Policy':<14}{name}\n{describe_dataset(x)}" for name, x in parts)
    rows = [
        ("Format", found["format"]),
        ("Holds", f"{found['episodes']:,} episodes, {found['steps']:,} steps"),
        ("Size", filesize.decimal(round((found["megabytes"] or 0) * 1e6))),
        ("Observations", found["observation_space"]),
        ("Actions", found["action_space"]),
        ("Endings", ", ".join(f"{count:,} {name}" for name, count in found["endings"].items())),
    ]
    for env, count in found["envs"].items():
        rows.append(("Env", f"{env}: {count:,} episodes"))
        if x := found["returns"].get(env):
            rows.append(("", f"return {x['mean']:,.2f}, from {x['min']:,.2f} to {x['max']:,.2f}"))
    for run in found["runs"]:
        for setup in run["setups"]:
            policy = ", ".join(f"{key} {value}" for key, value in setup["policy"].items())
            rows.append(("Run", f"{setup['run']}: {setup['family']}, {policy}"))
    for agent, (low, high) in found["agents"].items():
        rows.append(("Agent", f"{agent}, version {low}" + f" to {high}" * (high > low)))
    rows += [("Problem", problem) for problem in found["problems"]]
    if found["verified"] and (unchecked := found["episodes_without_checksum"]):
        rows.append(("Opened", f"every episode, but {unchecked:,} have no checksum to verify"))
    elif found["verified"]:
        rows.append(("Verified", "every episode opens whole"))
    return "\n".join(f"{label:<14}{text}" for label, text in rows)
