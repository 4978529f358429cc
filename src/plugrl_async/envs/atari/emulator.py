"""Make an ALE emulator, and load a game into it."""

import os
from functools import cache
from importlib import import_module
from typing import Any

from ale_py import ALEInterface, LoggerMode, roms

from plugrl_async._base.system import kernel_named
from plugrl_async.envs.atari.protocols import Cartridge
from plugrl_async.errors import ConfigError

_rom_path: Any = cache(roms.get_rom_path)


def make_emulator(sticky: float, max_frames: int) -> Any:
    ALEInterface.setLoggerMode(LoggerMode.Error)
    ale = ALEInterface()
    ale.setFloat("repeat_action_probability", sticky)
    ale.setInt("max_num_frames_per_episode", max_frames)
    return ale


def load(ale: Any, game: Cartridge) -> None:
    _load_rom(ale, _rom_path(game.rom))
    for name, value, choices, choose in (
        ("mode", game.mode, ale.getAvailableModes, ale.setMode),
        ("difficulty", game.difficulty, ale.getAvailableDifficulties, ale.setDifficulty),
    ):
        if value is not None and value not in choices():
            raise ConfigError(f"The {name} of {game.rom} is one of {choices()}, not {value}.")
        if value is not None:
            choose(value)


@cache
def quick_loader() -> Any:
    """The module of `_quick_load.c`, or None where it cannot work."""
    module = kernel_named("envs.atari._quick_load")
    library = str(import_module(ALEInterface.__module__).__file__)
    return module if module and module.install(os.fsencode(library)) else None


def _load_rom(ale: Any, path: Any) -> None:
    if (loader := quick_loader()) is None or ale.getBool("color_averaging"):
        ale.loadROM(path)
        return
    try:
        loader.skip(True)
        ale.loadROM(path)
    finally:
        loader.skip(False)
