"""A program that `torch.export.save` has written."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from plugrl_async.server.models.network import Input, Network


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
            output = self._module(*arguments, **keywords)
        if isinstance(output, Mapping):
            output = output.get("action", output.get("actions", output))
        return pytree.tree_leaves(output)[0].cpu().numpy()
