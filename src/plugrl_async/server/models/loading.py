"""Load the model that `--policy FILE` names, with the statistics that belong to it."""

import os
import pickle
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger

from plugrl_async._base.loading import require
from plugrl_async._base.system import usable_cores
from plugrl_async.errors import ConfigError
from plugrl_async.server.models.model import ModelAgent
from plugrl_async.server.options import PolicyOptions


def load_model(path: Path, options: PolicyOptions, rng: np.random.Generator) -> ModelAgent:
    try:
        model = _load(path, options.policy_device, options.policy_mode != "deterministic", rng)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"{path} cannot be loaded on {options.policy_device}: {type(error).__name__}: {error}. "
            "--policy takes an SB3 zip, an ONNX model, or a file of torch.export.save."
        ) from None
    if stats := _find_statistics(path, options.policy_stats):
        model.normalizer = _load_statistics(stats)
        logger.info(f"Observations are normalised with {stats}.")
    return model


def _load(path: Path, device: str, samples: bool, rng: np.random.Generator) -> ModelAgent:
    # The envs need the other cores.
    threads = int(os.environ.get("OMP_NUM_THREADS") or max(1, usable_cores() // 4))
    if path.suffix.lower() == ".onnx":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it would report to its makers
        from plugrl_async.server.models.onnx_model import OnnxModel

        return OnnxModel(path, device, threads, samples, rng)
    import torch

    torch.set_num_threads(threads)
    torch.manual_seed(int(rng.integers(2**62)))
    if path.suffix.lower() == ".zip":
        from plugrl_async.server.models.sb3_model import SB3Model

        return SB3Model(path, device, samples, rng)
    from plugrl_async.server.models.torch_model import TorchModel

    return TorchModel(path, device, samples, rng)


def _find_statistics(model: Path, given: str | None) -> Path | None:
    if given is not None:
        return None if given.lower() == "none" else Path(given).expanduser()
    folders = model.parent, model.with_suffix("")  # the second is where RL Zoo keeps them
    near = [path for folder in folders for path in sorted(folder.glob("*.pkl"))]
    near = [path for path in near if _holds_statistics(path)]
    if model.suffix.lower() == ".zip":  # an exported model may have them built in
        # Such as ppo_vecnormalize_500_steps.pkl for ppo_500_steps.zip.
        own = [x for x in near if re.sub(r"(?i)[_.-]?vec_?normalize", "", x.stem) == model.stem]
        own += [path for path in near if path.parent == folders[1]]
        only = near if len(list(model.parent.glob("*.zip"))) == 1 else []
        if len(found := own or only) == 1:
            return found[0]
    if near:
        logger.warning(
            f"{near[0]} holds VecNormalize statistics, which are NOT used. If {model.name} was "
            "trained with them, its scores are wrong without. Pass --policy-stats FILE, or none."
        )
    return None


def _holds_statistics(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return b"VecNormalize" in file.read(256)
    return False


def _load_statistics(path: Path) -> Any:
    require("sb3", "stable_baselines3")
    try:
        normalizer = pickle.loads(path.read_bytes())
        if "norm_obs" not in vars(normalizer):
            raise TypeError("it is something else")
    except Exception as error:
        raise ConfigError(f"{path} is not a file of VecNormalize.save: {error}.") from None
    normalizer.venv = None
    return normalizer
