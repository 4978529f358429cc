"""Pictures and videos of wire observations."""

import hashlib
import math
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from PIL import Image

_MAX_GRID_SIDE = 2048


_LONGEST_NAME = 240


def file_name(key: str, suffix: str) -> str:
    """An env's key as a name that stays inside its folder, and is short enough for any."""
    name = quote(key, safe="", errors="backslashreplace")
    if len(name) > _LONGEST_NAME:
        digest = hashlib.sha256(name.encode()).hexdigest()[:16]
        name = f"{name[: _LONGEST_NAME - len(digest) - 1]}-{digest}"
    return name + suffix


def picture(image: np.ndarray) -> Image.Image:
    return Image.fromarray(image[..., 0] if image.shape[2] < 3 else image[..., :3])


def grid(images: np.ndarray) -> np.ndarray:
    across = math.ceil(math.sqrt(len(images)))
    down = math.ceil(len(images) / across)
    stride = math.ceil(across * max(images.shape[1:3]) / _MAX_GRID_SIDE)
    images = images[:, ::stride, ::stride]
    _, height, width, channels = images.shape
    cells = np.zeros((down * across, height, width, channels), np.uint8)
    cells[: len(images)] = images
    cells = cells.reshape(down, across, height, width, channels).swapaxes(1, 2)
    return cells.reshape(down * height, across * width, channels)


class Videos:
    """One mp4 per image key, in a folder."""

    def __init__(self, folder: Path, fps: int) -> None:
        self.folder, self._fps = folder, fps
        self._writers: dict[str, Any] = {}

    def add(self, images: dict[str, np.ndarray]) -> None:
        import imageio_ffmpeg

        for key, image in images.items():
            frame = picture(image).convert("RGB")
            if key not in self._writers:
                self.folder.mkdir(parents=True, exist_ok=True)
                path = (self.folder / file_name(key, ".mp4")).resolve()
                self._writers[key] = imageio_ffmpeg.write_frames(
                    str(path),
                    frame.size,
                    fps=self._fps,
                    macro_block_size=2,
                    ffmpeg_log_level="error",
                )
                self._writers[key].send(None)
            self._writers[key].send(frame.tobytes())

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
