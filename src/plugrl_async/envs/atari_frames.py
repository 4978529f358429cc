"""Turn two Atari screens into one 84x84 gray frame: max, then resize, then grayscale.

`PlainFrames` does that with OpenCV. `KernelFrames` gets the same bytes from the optional compiled
kernel, which redoes only the screen rows that changed. It is used only if, in this process, it
agrees with the installed OpenCV and NumPy on test screens.
"""

import math
from functools import cache
from typing import Any

import cv2
import numpy as np

try:
    from plugrl_async.envs import _atari_kernel as kernel  # type: ignore[attr-defined]
except ImportError:
    kernel = None

SIDE = 84
_LUMA = np.array([0.2125, 0.7154, 0.0721])
_TAP = np.dtype([("target", "i4"), ("source", "i4"), ("weight", "f4")])


def shrink(rgb: np.ndarray) -> np.ndarray:
    weighted = cv2.resize(rgb, (SIDE, SIDE), interpolation=cv2.INTER_AREA) * _LUMA
    return (weighted[..., 0] + weighted[..., 1] + weighted[..., 2]).astype(np.uint8)


class PlainFrames:
    def __init__(self, ale: Any) -> None:
        self._ale = ale
        self._screens = np.zeros((2, *ale.getScreenDims(), 3), np.uint8)

    def grab(self, k: int) -> None:
        self._ale.getScreenRGB(self._screens[k])

    def pooled(self) -> np.ndarray:
        return shrink(np.maximum(*self._screens))


class KernelFrames:
    def __init__(self, ale: Any, palette: np.ndarray) -> None:
        """`palette` maps a colour index to (red, green, blue, known). It is learned from ALE."""
        height, width = ale.getScreenDims()
        self._ale, self._palette = ale, palette
        self._screen = np.zeros((height, width), np.uint8)
        self._both = np.zeros((2, height, width), np.uint8)  # index 0 is black
        self._kept = list(self._both)
        self._dirty = np.ones(height, np.uint8)
        self._taps = _taps(width), _taps(height)
        self._frame = np.zeros((SIDE, SIDE), np.uint8)

    def grab(self, k: int) -> None:
        self._ale.getScreen(self._screen)
        if not kernel.keep(self._screen, self._kept[k], self._dirty, self._palette):
            self._palette[self._screen, :3] = self._ale.getScreenRGB()
            self._palette[self._screen, 3] = 1

    def pooled(self) -> np.ndarray:
        kernel.shrink(self._both, self._dirty, self._palette, *self._taps, self._frame)
        return self._frame


def make_frames(ale: Any, game: str) -> PlainFrames | KernelFrames:
    if kernel_agrees(*ale.getScreenDims()):
        return KernelFrames(ale, _palette(game))
    return PlainFrames(ale)


@cache
def _palette(game: str) -> np.ndarray:
    return np.zeros((256, 4), np.float32)


@cache
def _taps(size: int) -> np.ndarray:
    """The share of each target pixel that each source pixel covers."""
    scale, taps = 1 / (SIDE / size), []
    for target in range(SIDE):
        start = target * scale
        end = start + scale
        for source in range(math.floor(start), min(math.ceil(end), size)):
            covered = min(end, source + 1) - max(start, source)
            if covered > 1e-3:
                taps.append((target, source, covered / min(scale, size - start)))
    return np.array(taps, _TAP)


@cache
def kernel_agrees(height: int, width: int) -> bool:
    if kernel is None:
        return False
    rng = np.random.default_rng(0)
    for colours in (2, 3, 5, 256):  # few colours make many ties in rounding
        palette = rng.integers(0, 256, (256, 4)).astype(np.float32)
        palette[::2, :3] = palette[::2, :1]  # grays, whose luma lies at an integer's edge
        screens = rng.integers(0, colours, (2, height, width), np.uint8)
        frame, dirty = np.zeros((SIDE, SIDE), np.uint8), np.ones(height, np.uint8)
        kernel.shrink(screens, dirty, palette, _taps(width), _taps(height), frame)
        if not np.array_equal(frame, shrink(palette[screens, :3].max(axis=0).astype(np.uint8))):
            return False
    return True
