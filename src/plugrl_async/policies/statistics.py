"""Find and load the `VecNormalize` statistics of a saved model. Without them it scores wrongly."""

import pickle
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from plugrl_async._base.loading import require
from plugrl_async.errors import ConfigError


def find_statistics(model: Path, given: str | None, was_normalized: bool | None) -> Path | None:
    """`was_normalized` is what the model's file says of its training, if anything."""
    if given is not None:
        return None if given.lower() == "none" else Path(given).expanduser()
    folder = model.parent
    # RL Zoo keeps one file for all models of a run, in a folder that is named for the env.
    others = {path.stem for path in folder.glob("*.zip")} - {model.stem}
    below = [x for x in folder.glob("*/vecnormalize.pkl") if not any(x.parent.glob("*.zip"))]
    near = {*folder.glob("*.pkl"), *model.with_suffix("").glob("*.pkl"), *below}
    near = {path for path in near if _holds_statistics(path)}
    own = [x for x in sorted(near) if model.stem in (_model_named_by(x), _folder_below(x, folder))]
    possible = own or [x for x in sorted(near) if _model_named_by(x) not in others]
    if was_normalized is False and not own and (others or len(possible) != 1):
        return None
    if len(possible) == 1 and model.suffix.lower() == ".zip":
        return possible[0]
    if possible:  # several, or those of an exported model, which may have them built in
        raise ConfigError(
            f"It is unclear whether {model.name} needs the VecNormalize statistics in "
            f"{' or '.join(map(str, possible[:3]))}. Pass --policy-stats FILE, or none."
        )
    if was_normalized:
        raise ConfigError(
            f"{model.name} was trained under VecNormalize, and its statistics are not beside it. "
            "Pass --policy-stats FILE, or none if that left the observations as they were."
        )
    return None


def _model_named_by(statistics: Path) -> str:
    """Such as ppo_500_steps for ppo_vecnormalize_500_steps.pkl."""
    return re.sub(r"(?i)[_.-]?vec_?normalize", "", statistics.stem)


def _folder_below(statistics: Path, folder: Path) -> str | None:
    return None if statistics.parent == folder else statistics.parent.name


def _holds_statistics(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return b"VecNormalize" in file.read(256)
    return False


def load_statistics(path: Path) -> Any:
    require("sb3", "stable_baselines3")
    try:
        normalizer = pickle.loads(path.read_bytes())
        if "norm_obs" not in vars(normalizer):
            raise TypeError("it is something else")
    except Exception as error:
        raise ConfigError(f"{path} is not a file of VecNormalize.save: {error}.") from None
    normalizer.venv = None
    return normalizer
