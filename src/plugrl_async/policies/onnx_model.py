"""An ONNX model, on ONNX Runtime."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from plugrl_async.errors import ConfigError
from plugrl_async.policies.network import Input, Network

_DTYPES = {"float": "float32", "double": "float64"}


class OnnxModel(Network):
    def __init__(self, path: Path, device: str, threads: int, samples: bool, rng: Any) -> None:
        kind, _, index = device.partition(":")
        provider = f"{kind.upper()}ExecutionProvider"
        if provider not in onnxruntime.get_available_providers():
            raise ConfigError(
                f"This ONNX Runtime cannot use {device}. For cuda, install onnxruntime-gpu."
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        chosen = [(provider, {"device_id": index} if index else {})]
        self._session = session = onnxruntime.InferenceSession(str(path), options, providers=chosen)
        outputs = [output.name for output in session.get_outputs()]
        self._output = [name for name in outputs if name in ("action", "actions")][:1] or outputs[
            :1
        ]
        inputs = [
            Input(
                x.name,
                tuple(size if isinstance(size, int) else None for size in x.shape),
                np.dtype(_DTYPES.get(name := x.type[len("tensor(") : -1], name)),
            )
            for x in session.get_inputs()
        ]
        super().__init__(path, inputs, samples, rng)

    def _run(self, arrays: list[np.ndarray]) -> np.ndarray:
        feed = {wanted.name: array for wanted, array in zip(self._inputs, arrays)}
        return self._session.run(self._output, feed)[0]
