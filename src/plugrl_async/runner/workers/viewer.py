"""Show one env's episodes in a window, or save them as GIFs. It runs in that env's worker."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from plugrl_async._base.spaces import Tree
from plugrl_async.errors import ConfigError
from plugrl_async.protocol.observation import WireFormat
from plugrl_async.recording.video import picture

_MAX_SIDE = 480
_MAX_FRAMES = 2000  # a longer episode's GIF keeps every second, fourth, ... frame


class Viewer:
    def __init__(self, mode: str, fps: float, folder: Path) -> None:
        self._mode, self._fps, self._folder = mode, fps, folder
        self._frames: list[Image.Image] = []
        self._seen, self._stride = 0, 1
        self._window: Any = None
        self._due = 0.0

    def show(self, env: Any, obs: Any) -> None:
        self._seen += 1
        if self._mode == "human":
            self._draw(_frame(env, obs))
        elif (self._seen - 1) % self._stride == 0:
            frame = _frame(env, obs)
            frame.thumbnail((_MAX_SIDE, _MAX_SIDE))
            self._frames.append(frame.quantize(method=Image.Quantize.FASTOCTREE))
            if len(self._frames) >= _MAX_FRAMES:
                self._frames, self._stride = self._frames[::2], 2 * self._stride

    def end_episode(self, seed: int) -> None:
        if self._frames:
            self._folder.mkdir(parents=True, exist_ok=True)
            first, *rest = self._frames
            path, duration = self._folder / f"seed_{seed}.gif", 1000 * self._stride / self._fps
            first.save(path, save_all=True, append_images=rest, duration=duration, loop=0)
        self._frames, self._seen, self._stride = [], 0, 1

    def _draw(self, frame: Image.Image) -> None:
        import pygame

        if self._window is None:
            pygame.display.init()
            pygame.display.set_caption("plugrl-async")
            self._window = pygame.display.set_mode(frame.size)
        self._window.blit(pygame.image.frombytes(frame.tobytes(), frame.size, "RGB"), (0, 0))
        pygame.event.pump()
        pygame.display.flip()
        time.sleep(max(0.0, self._due - time.monotonic()))
        self._due = time.monotonic() + 1 / self._fps


def _frame(env: Any, obs: Any) -> Image.Image:
    """What the env renders, or else its first image."""
    if getattr(env, "render_mode", None) == "rgb_array":
        return picture(np.asarray(env.render())).convert("RGB")
    tree = Tree(env.observation_space)
    images = WireFormat(tree).one([x.pick(obs, "observation") for x in tree.leaves])["images"]
    if not images:
        raise ConfigError("This env has nothing to show: it neither renders nor observes images.")
    return picture(next(iter(images.values()))).convert("RGB")
