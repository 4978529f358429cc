"""Write the files that PlugRL's own client has for each process."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from plugrl_async.recording.files import FORMAT_VERSION, write_json
from plugrl_async.recording.summary import summarize
from plugrl_async.runner.base import Runner
from plugrl_async.runner.messages import Place


def process_folder(place: Place) -> Path:
    return place.folder / "rollout" / f"proc_{place.rank:03d}"


def write_process_files(
    runner: Runner, place: Place, seed: int | None, snapshots: Sequence[Mapping[str, Any]]
) -> None:
    """`snapshots` has one for each collector that this rank is split into."""
    summary = summarize(snapshots)
    waits = summary["seconds_waiting_for"]
    successes = [x for snapshot in snapshots for x in snapshot["recent_successes"]]
    is_judged = any(snapshot["judged"] for snapshot in snapshots)
    identity = {"format_version": FORMAT_VERSION, "process_id": place.rank}
    manifest = {
        "exp_name": place.folder.name,
        "total_processes": place.world,
        "seed": seed,
        "num_envs": runner.num_envs,
        "recorder": asdict(runner.recorder),
    }
    ending = {
        "completed_episodes": summary["episodes"],
        "mean_return": summary["recent_return"],
        "mean_success_rate": sum(successes) / len(successes) if is_judged else None,
        "timing": {
            "env_steps": summary["env_steps"],
            "infer_wait_s": (waits["server"] + waits["network"]) / max(1, len(snapshots)),
            "env_step_s": waits["envs"] / max(1, len(snapshots)),
            "elapsed_s": summary["seconds"],
            "effective_fps": summary["steps_per_second"],
        },
    }
    with suppress(OSError):  # the launcher reports a run folder that cannot be written
        write_json(process_folder(place) / "manifest.json", identity | manifest)
        write_json(process_folder(place) / "summary.json", identity | ending)
