"""A model that is only a function of arrays: from ONNX, or an exported torch program.

For a Discrete space it gives either the action, or a score for each, such as logits or Q-values.
"""

from abc import abstractmethod
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from plugrl_async._base.spaces import Leaf, Misfit, Tree
from plugrl_async.policies.model import Act, ModelAgent


class Input(NamedTuple):
    name: str
    shape: tuple[int | None, ...]  # None is any size. The first axis is the batch
    dtype: np.dtype


class Network(ModelAgent):
    def __init__(self, path: Path, inputs: list[Input], samples: bool, rng: Any) -> None:
        super().__init__(path)
        self._inputs, self._samples, self._rng = inputs, samples, rng
        boxes: Any = {
            x.name: spaces.Box(0, 1, [n or 1 for n in x.shape[1:]], x.dtype.type) for x in inputs
        }
        self.own_observation_space = (
            spaces.Dict(boxes) if len(inputs) > 1 else next(iter(boxes.values()), None)
        )

    @abstractmethod
    def _run(self, arrays: list[np.ndarray]) -> np.ndarray:
        """The actions among its outputs."""

    def _bind(self, observations: Tree, action_space: Any) -> Act:
        leaves = self._leaves_for_inputs([x for x in observations.leaves if not x.opaque])
        for leaf, wanted in zip(leaves, self._inputs):
            sizes = wanted.shape[1:] or (1,)
            given = leaf.shape or (1,)
            if len(sizes) != len(given) or any(n not in (None, k) for n, k in zip(sizes, given)):
                raise Misfit(f"its input {wanted.name!r} has the shape {wanted.shape}, batch first")
        act = partial(self._predict, leaves, action_space)
        act(observations.nest([np.zeros((2, *x.shape), x.dtype) for x in observations.leaves]))
        return lambda observations, _: act(observations)

    def _leaves_for_inputs(self, leaves: list[Leaf]) -> list[Leaf]:
        """By name, or for a Tuple space or a single array by position."""
        by_name = {"_".join(map(str, leaf.path)): leaf for leaf in leaves}
        names = [wanted.name.replace(".", "_") for wanted in self._inputs]
        if all(name in by_name for name in names):
            return [by_name[name] for name in names]
        named = len(leaves) > 1 and any(isinstance(key, str) for x in leaves for key in x.path)
        if named or len(leaves) != len(names):
            raise Misfit(f"its inputs are {', '.join(names)}")
        return leaves

    def _predict(self, leaves: list[Leaf], space: Any, observations: Any) -> np.ndarray:
        arrays = [
            np.asarray(x.pick(observations, ""), y.dtype) for x, y in zip(leaves, self._inputs)
        ]
        rows, outputs = len(arrays[0]), []
        arrays = [
            x.reshape(rows, *[-1] * (len(y.shape) - 1)) if x[0].size == 1 else x
            for x, y in zip(arrays, self._inputs)
        ]
        batch = self._inputs[0].shape[0] or rows  # a fixed one is filled by repeating rows
        for start in range(0, rows, batch):
            chosen = np.minimum(np.arange(start, start + batch), rows - 1)
            outputs.append(self._run([array[chosen] for array in arrays]))
            if outputs[-1].shape[:1] != (batch,):
                raise Misfit(f"for {batch} rows it gives the shape {outputs[-1].shape}")
        return self._as_actions(np.concatenate(outputs)[:rows], space)

    def _as_actions(self, output: np.ndarray, space: Any) -> np.ndarray:
        rows = len(output)
        scored = isinstance(space, spaces.Discrete) and output.dtype.kind == "f"
        if scored and output.shape == (rows, space.n):
            if self._samples:  # the Gumbel trick: a draw from the softmax
                output = output + self._rng.gumbel(size=output.shape)
            return space.start + output.argmax(1)
        if output[0].size != np.prod(space.shape) or (scored and (output % 1).any()):
            raise Misfit(f"for each row it gives {output.dtype} of shape {output.shape[1:]}")
        actions = output.reshape(rows, *space.shape)
        return actions.clip(space.low, space.high) if isinstance(space, spaces.Box) else actions
