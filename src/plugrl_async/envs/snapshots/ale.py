"""Save all that decides an Atari emulator's future.

ALE's own `cloneState` leaves out the action that sticks, the pictures, where the video chip draws
its five moving objects, and whether a frame is half drawn. A game that goes on from such a state
shows wrong frames, Q*bert and Tetris above all, and a half-drawn frame can overrun its buffer.
ALE has no call for these, so we read and write them in its memory. That needs the places that they
have in a build which we know, and any other build is refused.
"""

import ctypes
import os
import struct
from functools import cache
from importlib import import_module
from typing import Any

import ale_py

from plugrl_async.errors import ConfigError

_KNOWN_RELEASES = ("0.12.0", "0.12.1")
_INEXACT_GAMES = ("pitfall2", "miniature_golf")  # their cartridge or score keeps more than that
_PATH_TO_CHIP = (0, 40, 40)  # ALEInterface.theOSystem, then its myConsole, then its myMediaSource
_MEDIA_SOURCE = 16  # where that last pointer leads, within the chip
_ENVIRONMENT = 24  # in ALEInterface
_STICKY_CHANCE, _STICKY = 524_632, 524_664  # in StellaEnvironment
_LAST_ACTIONS = struct.Struct("=iiff")  # of both players, and how far each turns a paddle
_BUFFER_BYTES, _MASK_BYTES = 160 * 300, 160
_TABLES = {  # into which the chip's masks point, and their sizes
    "16ourBallMaskTable": 4 * 4 * 320,
    "18ourMissleMaskTable": 4 * 8 * 4 * 320,
    "18ourPlayerMaskTable": 4 * 2 * 8 * 320,
    "20ourDisabledMaskTable": 640,
    "17ourPlayfieldTable": 2 * 160 * 4,
}


class _Chip(ctypes.Structure):
    """Those fields of ALE's class `TIA` that we need."""

    _fields_ = (
        ("_before_flag", ctypes.c_char * 49),
        ("is_half_drawn", ctypes.c_bool),
        ("buffers", ctypes.c_size_t * 2),  # of this frame and the one before
        ("next_pixel", ctypes.c_size_t),
        ("_left", ctypes.c_uint32),
        ("width", ctypes.c_uint32),
        ("_top", ctypes.c_uint32),
        ("height", ctypes.c_uint32),
        ("_before_masks", ctypes.c_char * 664),
        ("masks", ctypes.c_size_t * 6),  # the last is the playfield's
        ("_after_masks", ctypes.c_char * 34),
        ("is_greyed", ctypes.c_bool),
    )


def check_can_save(ale: Any, game: str) -> None:
    if game in _INEXACT_GAMES:
        raise ConfigError(f"ALE does not save all of the game {game}")
    if not _is_known_build(ale):
        raise ConfigError(
            f"ALE does not save all of a game, and we can add the rest only in its releases "
            f"{' and '.join(_KNOWN_RELEASES)} for 64-bit Linux"
        )


def save(ale: Any) -> tuple[Any, ...]:
    """Plain data. Call `check_can_save` first."""
    chip, environment = _parts_of(ale, _pointer_at)
    pictures = [ctypes.string_at(buffer, chip.width * chip.height) for buffer in chip.buffers]
    return (
        ale.cloneState(include_rng=True).serialize(),
        _LAST_ACTIONS.unpack(ctypes.string_at(environment + _STICKY, _LAST_ACTIONS.size)),
        pictures,
        [_place_of(mask) for mask in chip.masks],
        (chip.is_half_drawn, chip.is_greyed, chip.next_pixel - chip.buffers[0]),
    )


def restore(ale: Any, saved: tuple[Any, ...]) -> None:
    state, last_actions, pictures, places, (is_half_drawn, is_greyed, drawn) = saved
    chip, environment = _parts_of(ale, _pointer_at)
    masks = [_mask_at(table, offset, k == 5) for k, (table, offset) in enumerate(places)]
    sizes = [*map(len, pictures), len(masks)]
    if sizes != [chip.width * chip.height] * 2 + [6] or not 0 <= drawn <= _BUFFER_BYTES:
        raise ValueError("The state's pictures do not fit this game.")
    ale.restoreState(ale_py.ALEState(state))
    ctypes.memmove(environment + _STICKY, _LAST_ACTIONS.pack(*last_actions), _LAST_ACTIONS.size)
    for buffer, picture in zip(chip.buffers, pictures):
        ctypes.memmove(buffer, bytes(picture), len(picture))
    chip.masks[:], chip.next_pixel = masks, chip.buffers[0] + drawn
    chip.is_half_drawn, chip.is_greyed = is_half_drawn, is_greyed
    _library()._ZN3ale17StellaEnvironment13processScreenEv(ctypes.c_void_p(environment))  # noqa: SLF001


def _parts_of(ale: Any, pointer_at: Any) -> tuple[Any, int]:
    """The video chip, and the address of ALE's `StellaEnvironment`. Each load makes new ones."""
    # nanobind keeps the C++ object inside the Python one, at a distance that it notes there.
    address = interface = id(ale) + ctypes.c_int32.from_address(id(ale) + 16).value
    for offset in _PATH_TO_CHIP:
        address = pointer_at(address + offset)
    return _Chip.from_address(address - _MEDIA_SOURCE), pointer_at(interface + _ENVIRONMENT)


def _pointer_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _is_known_build(ale: Any) -> bool:
    """It reads through /proc, where a wrong address is an error and not a crash."""
    if ale_py.__version__.partition("+")[0] not in _KNOWN_RELEASES:
        return False
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:

            def read(address: int, form: str = "Q") -> Any:
                data = os.pread(memory.fileno(), struct.calcsize(form), address)
                return struct.unpack(form, data)[0]

            chip, environment = _parts_of(ale, read)
            return (
                read(ctypes.addressof(chip)) == _address_of("_ZTVN3ale6stella3TIAE") + 16
                and (chip.height, chip.width) == tuple(ale.getScreenDims())
                and all(map(_place_of, chip.masks))
                and 0 <= read(environment + _STICKY_CHANCE, "f") <= 1
                and read(environment + _STICKY + 4, "i") == 18  # the second player never acts
            )
    except (OSError, ValueError, OverflowError, LookupError, struct.error):
        return False


@cache
def _library() -> Any:
    return ctypes.CDLL(import_module(ale_py.ALEInterface.__module__).__file__)


def _address_of(symbol: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(_library(), symbol))


@cache
def _tables() -> list[range]:
    starts = [_address_of(f"_ZN3ale6stella3TIA{name}E") for name in _TABLES]
    return [range(start, start + size) for start, size in zip(starts, _TABLES.values())]


def _place_of(mask: int) -> tuple[int, int]:
    """The table and the place in it, which unlike an address hold in every process."""
    for number, table in enumerate(_tables()):
        if mask in table:
            return number, mask - table.start
    raise LookupError("A mask of the video chip lies in none of its tables.")


def _mask_at(number: int, offset: int, is_playfield: bool) -> int:
    table = _tables()[number]
    if not 0 <= offset <= len(table) - _MASK_BYTES * (4 if is_playfield else 1):
        raise ValueError("A mask of the state lies outside its table.")
    return table[offset]
