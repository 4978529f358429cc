"""Load the model that `--policy FILE` names, with the statistics that belong to it."""

import math
import os
from pathlib import Path

import numpy as np
from loguru import logger

from plugrl_async._base.system import usable_cores
from plugrl_async.errors import ConfigError
from plugrl_async.policies.model import ModelAgent
from plugrl_async.policies.options import PolicyOptions
from plugrl_async.policies.statistics import find_statistics, load_statistics

_LARGE_MODEL = 1 << 20  # bytes of its file. SB3's default CNN is above it, and its MLP far below


def _is_large(path: Path) -> bool:
    return path.is_file() and path.stat().st_size >= _LARGE_MODEL


def threads_for(path: Path, cores: int | None) -> int:
    """`cores` are those that the model shares with one collector's envs, if it is a copy."""
    if given := os.environ.get("OMP_NUM_THREADS"):
        return int(given)
    if cores is not None and _is_large(path):
        return math.ceil(cores / 2)  # a row then takes about as long as the env's step
    return max(1, (cores or usable_cores()) // 4)  # the envs need the other cores


def load_model(
    path: Path, options: PolicyOptions, rng: np.random.Generator, cores: int | None = None
) -> ModelAgent:
    threads, samples = threads_for(path, cores), options.policy_mode != "deterministic"
    try:
        model = _load(path, options.policy_device, threads, samples, rng)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"{path} cannot be loaded on {options.policy_device}: {type(error).__name__}: {error}. "
            "--policy takes an SB3 zip, an ONNX model, or a file of torch.export or torch.jit."
        ) from None
    model.is_small = options.policy_device == "cpu" and not _is_large(path)
    if stats := find_statistics(path, options.policy_stats, model.was_normalized):
        model.normalizer = load_statistics(stats)
        logger.info(f"Observations are normalised with {stats}.")
    return model


def _load(
    path: Path, device: str, threads: int, samples: bool, rng: np.random.Generator
) -> ModelAgent:
    if path.suffix.lower() == ".onnx":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it would report to its makers
        from plugrl_async.policies.onnx_model import OnnxModel

        return OnnxModel(path, device, threads, samples, rng)
    import torch

    torch.set_num_threads(threads)
    torch.manual_seed(int(rng.integers(2**62)))
    if path.suffix.lower() == ".zip":
        from plugrl_async.policies.sb3_model import SB3Model

        return SB3Model(path, device, samples, rng)
    from plugrl_async.policies.torch_model import ScriptModel, TorchModel, is_torchscript

    return (ScriptModel if is_torchscript(path) else TorchModel)(path, device, samples, rng)
