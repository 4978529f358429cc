"""Turn the last two Atari screens of a step into one small gray frame.

`PlainFrames` does that with OpenCV. `KernelFrames` gets the same bytes from the optional compiled
kernel, which redoes only the parts of the screen that changed. It is used only if, in this process,
it agrees with the installed OpenCV and NumPy on test screens.
"""

import math
import threading
from functools import cache
from typing import Any, get_args

import cv2
import numpy as np

from plugrl_async.envs.atari.protocols import Protocol, Style

try:
    from plugrl_async.envs.atari import _atari_kernel as kernel  # type: ignore[attr-defined]
except ImportError:
    kernel = None

_LUMA = np.array([0.2125, 0.7154, 0.0721])
_TAP = np.dtype([("target", "i4"), ("source", "i4"), ("weight", "f4")])
_MAX_KERNEL_SIDE = 160


def read_screen(ale: Any, style: Style) -> np.ndarray:
    return ale.getScreenGrayscale() if style == "gymnasium" else ale.getScreenRGB()


def shrink(screen: np.ndarray, style: Style, side: int) -> np.ndarray:
    """PlugRL resizes first, SB3 turns gray first, and Gymnasium has ALE's own gray screen."""
    if style == "sb3":
        screen = cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY)
    small = cv2.resize(screen, (side, side), interpolation=cv2.INTER_AREA)
    if style != "plugrl":
        return small
    weighted = small * _LUMA
    return (weighted[..., 0] + weighted[..., 1] + weighted[..., 2]).astype(np.uint8)


class PlainFrames:
    """Keeps the latest step's two screens, and in Gymnasium's style the first of the one before."""

    def __init__(self, ale: Any, protocol: Protocol) -> None:
        self._ale, self._style, self._side = ale, protocol.style, protocol.screen_size
        self._single = protocol.frame_skip == 1
        self._kept = self._blank(3 if self._style == "gymnasium" else 2)

    def _blank(self, count: int) -> np.ndarray:
        return np.zeros((count, *self.screen().shape), np.uint8)

    def screen(self) -> np.ndarray:
        return read_screen(self._ale, self._style)

    def first(self, screen: np.ndarray) -> np.ndarray:
        """The frame of a new game."""
        if self._style == "gymnasium":  # the other styles keep the last game's screens
            self._keep(0)
            self._keep(1)
        return shrink(screen, self._style, self._side)

    def grab(self, k: int) -> None:
        """Keep the emulator's screen as the step's first (0) or second (1)."""
        if self._single:
            self._keep(0)
        elif not k and self._style == "gymnasium":
            self._kept[2] = self._kept[0]
        self._keep(k)

    def _keep(self, k: int) -> None:
        self._kept[k] = self.screen()

    def pooled(self, with_older: bool = False) -> np.ndarray:
        """Gymnasium pools in place, so where it misses a second screen, an older one shows."""
        screens = self._kept[: 3 if with_older and not self._single else 2]
        return shrink(self._colours(screens).max(axis=0), self._style, self._side)

    def _colours(self, screens: np.ndarray) -> np.ndarray:
        return screens

    def save(self) -> Any:
        """A step that a game's end cuts short shows the screens that are kept."""
        return self._kept.tobytes()

    def restore(self, saved: Any) -> None:
        self._kept.data.cast("B")[:] = saved


class _Scratch(threading.local):
    """A screen that all envs of a thread read into, so that it stays in the processor's cache."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.screen: Any = np.zeros(shape, np.uint8).data


class KernelFrames(PlainFrames):
    """Its screens hold colour indices, of which 0 is black."""

    def __init__(self, ale: Any, protocol: Protocol, palette: np.ndarray) -> None:
        """`palette` maps a colour index to (red, green, blue, known). It is learned from ALE."""
        super().__init__(ale, protocol)
        height, width = shape = tuple(ale.getScreenDims())
        self._palette, self._scratch = palette, _scratch(shape)
        dirty, taps = _all_dirty(height, width), (_taps(x, self._side) for x in (width, height))
        self._dirty = dirty
        self._frame = np.zeros((self._side, self._side), np.uint8)
        # The kernel gets memoryviews, because an array describes its memory anew for every call.
        self._for_keep = [(kept.data, dirty.data, palette.data) for kept in self._kept]
        arrays = self._kept[:2], dirty, palette, *taps, self._frame
        self._for_shrink = *(array.data for array in arrays), get_args(Style).index(self._style)

    def _blank(self, count: int) -> np.ndarray:
        return np.zeros((count, *self._ale.getScreenDims()), np.uint8)

    def _keep(self, k: int) -> None:
        self._ale.getScreen(screen := self._scratch.screen)
        if not kernel.keep(screen, *self._for_keep[k]):
            screen = np.asarray(screen)
            self._palette[screen, :3] = np.atleast_3d(self.screen())
            self._palette[screen, 3] = 1

    def pooled(self, with_older: bool = False) -> np.ndarray:
        if with_older:
            return super().pooled(True)
        kernel.shrink(*self._for_shrink)
        return self._frame

    def _colours(self, screens: np.ndarray) -> np.ndarray:
        return _look_up(self._palette, screens, self._style)

    def save(self) -> Any:
        """Another process may not have learned the colours of these screens."""
        return super().save(), self._palette.astype(np.uint8).tobytes()

    def restore(self, saved: Any) -> None:
        super().restore(saved[0])
        palette = np.frombuffer(saved[1], np.uint8).reshape(self._palette.shape)
        np.copyto(self._palette, palette, where=palette[:, 3:] > self._palette[:, 3:])
        self._dirty[:] = 0, self._kept.shape[-1]


def make_frames(ale: Any, game: str, protocol: Protocol) -> PlainFrames:
    if kernel_agrees(*ale.getScreenDims(), protocol.style, protocol.screen_size):
        return KernelFrames(ale, protocol, _palette(game, protocol.style))
    return PlainFrames(ale, protocol)


_scratch = cache(_Scratch)


@cache
def _palette(game: str, style: Style) -> np.ndarray:
    return np.zeros((256, 4), np.float32)


def _all_dirty(height: int, width: int) -> np.ndarray:
    """For each row of the screen, where its changed columns start and stop."""
    return np.tile(np.array([0, width], np.int32), (height, 1))


def _look_up(palette: np.ndarray, screens: np.ndarray, style: Style) -> np.ndarray:
    colours = palette[:, 0] if style == "gymnasium" else palette[:, :3]
    return colours.astype(np.uint8).take(screens, 0)


@cache
def _taps(size: int, side: int) -> np.ndarray:
    """The share of each target pixel that each source pixel covers."""
    scale, taps = 1 / (side / size), []
    for target in range(side):
        start = target * scale
        end = start + scale
        for source in range(math.floor(start), min(math.ceil(end), size)):
            covered = min(end, source + 1) - max(start, source)
            if covered > 1e-3:
                taps.append((target, source, covered / min(scale, size - start)))
    return np.array(taps, _TAP)


@cache
def kernel_agrees(height: int, width: int, style: Style, side: int) -> bool:
    if kernel is None or side > _MAX_KERNEL_SIDE:
        return False
    rng, taps = np.random.default_rng(0), (_taps(width, side), _taps(height, side))
    for colours in (2, 3, 5, 256):  # few colours make many ties in rounding
        palette = rng.integers(0, 256, (256, 4)).astype(np.float32)
        palette[::2, :3] = palette[::2, :1]  # grays, whose luma lies at an integer's edge
        screens = rng.integers(0, colours, (2, height, width), np.uint8)
        frame, dirty = np.zeros((side, side), np.uint8), _all_dirty(height, width)
        kernel.shrink(screens, dirty, palette, *taps, frame, get_args(Style).index(style))
        expected = shrink(_look_up(palette, screens, style).max(axis=0), style, side)
        if not np.array_equal(frame, expected):
            return False
    return True
