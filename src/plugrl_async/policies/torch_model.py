"""A program that `torch.export.save` or `torch.jit.save` has written."""

import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from plugrl_async._base.spaces import Misfit, Tree
from plugrl_async.policies.model import Act
from plugrl_async.policies.network import Input, Network

_FLOAT = np.dtype(np.float32)


class TorchModel(Network):
    def __init__(self, path: Path, device: str, samples: bool, rng: Any) -> None:
        with path.open("rb") as file:
            program = move_to_device_pass(torch.export.load(file), device)
        self._module, self._device = program.module(), device
        self._structure = structure = program.call_spec.in_spec
        traced = {node.name: node.meta.get("val") for node in program.graph.nodes}
        names = program.graph_signature.user_inputs
        places = pytree.tree_flatten_with_path(pytree.tree_unflatten(names, structure))[0]
        inputs = [
            Input(
                # A dict's keys, below the argument that holds it; else the argument's name.
                "_".join(str(getattr(step, "key", getattr(step, "idx", ""))) for step in place[2:])
                or name,
                tuple(size if isinstance(size, int) else None for size in traced[name].shape),
                torch.empty(0, dtype=traced[name].dtype).numpy().dtype,
            )
            for place, name in places
        ]
        super().__init__(path, inputs, samples, rng)

    def _run(self, arrays: list[np.ndarray]) -> np.ndarray:
        tensors = [torch.from_numpy(array).to(self._device) for array in arrays]
        arguments, keywords = pytree.tree_unflatten(tensors, self._structure)
        with torch.no_grad():
            return _actions_in(self._module(*arguments, **keywords))


class ScriptModel(Network):
    """Its file says nothing of its inputs' shapes and dtypes, so they are tried on the env's."""

    def __init__(self, path: Path, device: str, samples: bool, rng: Any) -> None:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that torch prefers its newer format
            self._module, self._device = torch.jit.load(file, map_location=device), device
        self._module.train(False)
        self._arguments = self._module.forward.schema.arguments[1:]
        self._takes_dict = str(self._arguments[0].type).startswith("Dict")
        super().__init__(path, [], samples, rng)

    def _bind(self, observations: Tree, action_space: Any) -> Act:
        leaves = [leaf for leaf in observations.leaves if not leaf.opaque]
        names = [x.name for x in self._arguments if not x.has_default_value()]
        if self._takes_dict:
            names = ["_".join(map(str, leaf.path)) for leaf in leaves]
        self._inputs = [Input(name, (), _FLOAT) for name in names]
        leaves, errors = self._leaves_for_inputs(leaves), []
        for batch, as_floats in product((None, 1), (True, False)):  # a trace may fix its batch
            self._inputs = [
                Input(name, (batch, *leaf.shape), _FLOAT if as_floats else leaf.dtype)
                for name, leaf in zip(names, leaves)
            ]
            try:
                return super()._bind(observations, action_space)
            except (Misfit, RuntimeError, torch.jit.Error) as error:
                errors.append(str(error).strip().splitlines()[-1])
        raise Misfit(errors[0])

    def _run(self, arrays: list[np.ndarray]) -> np.ndarray:
        tensors: Any = [torch.from_numpy(array).to(self._device) for array in arrays]
        if self._takes_dict:
            tensors = [{wanted.name: tensor for wanted, tensor in zip(self._inputs, tensors)}]
        with torch.no_grad():
            return _actions_in(self._module(*tensors))


def is_torchscript(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.split("/")[1:] == ["constants.pkl"] for name in archive.namelist())
    return False


def _actions_in(output: Any) -> np.ndarray:
    if isinstance(output, Mapping):
        output = output.get("action", output.get("actions", output))
    return pytree.tree_leaves(output)[0].cpu().numpy()
