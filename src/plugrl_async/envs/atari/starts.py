"""Start an Atari game from a stored state, where that is the very start that a reset would give.

A reset emulates about 70 frames, and restoring a state costs half of one. But a reset keeps the
console's memory and draws its timer at random, and many games start differently for that. So a
game's starts are stored only if resets after different play, and over scrambled memory, all end in
the same state and screens. The trials are seeded, and give every process the same verdict.
"""

import math
import re
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from ale_py import Action

from plugrl_async.envs.atari.emulator import load, make_emulator
from plugrl_async.envs.atari.frames import read_screen
from plugrl_async.envs.atari.protocols import Cartridge, Protocol

WORTH_RESETS = 32  # about as many take the time of the trials
_TRIALS = 12
_PLAYED = 16  # frames before a reset, times the trial's number up to 8
_MAX_STICKY = 0.9
_GENERATOR = re.compile(rb"(?s)....\d{1,10}(?: \d{1,10}){600,}")  # a length, and a Mersenne twister
_trying = threading.Lock()


@dataclass(frozen=True)
class Starts:
    states: list[Any]  # after a reset and 0, 1, ... no-ops
    screen: np.ndarray  # after the reset. A state holds no picture

    def restore(self, ale: Any, noops: int, sticky: float) -> bool:
        """Do what a reset and `noops` no-ops would. False if that needs the real thing."""
        stored = max(0, noops - 1)  # the last one is emulated, to draw the screen
        if sticky:
            if sticky > _MAX_STICKY or not ale.game_over():
                return False
            # A state lacks the action that sticks. After a game's end, `act` only draws whether
            # to take the new one: so repeat NOOP until it must have been taken, undo those draws,
            # and make the draws of the no-ops that are stored.
            before = ale.cloneState(include_rng=True)
            _noops(ale, math.ceil(math.log(1e-20, sticky)))
            ale.restoreState(before)
            _noops(ale, stored)
        ale.restoreState(self.states[stored])
        _noops(ale, noops - stored)
        return True


def find(game: Cartridge, protocol: Protocol, trials: int = _TRIALS) -> Starts | None:
    """None if the game's start can vary. The trials are made once in a process."""
    with _trying:
        return _try(game, protocol, trials)


@cache
def _try(game: Cartridge, protocol: Protocol, trials: int) -> Starts | None:
    ale = make_emulator(0.0, protocol.max_frames)
    ale.setInt("random_seed", 0)
    load(ale, game)
    generator = _sticky_generator(ale)
    ale.reset_game()
    if not generator or _sticky_generator(ale) != generator:
        return None
    starts = Starts([], read_screen(ale, protocol.style))
    first, screens = _essence(ale), [ale.getScreen().tobytes()]
    for _ in range(protocol.noop_max + protocol.frame_skip + 2):
        starts.states.append(ale.cloneState())
        if ale.act(Action.NOOP) or ale.game_over():
            return None
        screens.append(ale.getScreen().tobytes())
    rng, actions = np.random.default_rng(0), ale.getMinimalActionSet()

    def play(frames: int) -> None:
        for k in rng.integers(len(actions), size=frames):
            ale.act(actions[k])

    for trial in range(trials):
        play(_PLAYED * (trial % 9))
        for address, value in enumerate(rng.integers(256, size=128).tolist() if trial % 2 else ()):
            ale.setRAM(address, value)
        ale.reset_game()
        if _essence(ale) != first or ale.getScreen().tobytes() != screens[0]:
            return None
    for trial in range(trials):  # no part of an earlier picture may show through
        play(_PLAYED)
        ale.restoreState(starts.states[stored := trial % max(1, protocol.noop_max)])
        for screen in screens[stored + 1 : stored + 4]:
            ale.act(Action.NOOP)
            if ale.getScreen().tobytes() != screen:
                return None
    return starts


def _noops(ale: Any, count: int) -> None:
    for _ in range(count):
        ale.act(Action.NOOP)


def _sticky_generator(ale: Any) -> list[bytes]:
    return _GENERATOR.findall(ale.cloneState(include_rng=True).serialize())[1:]


def _essence(ale: Any) -> bytes:
    """The whole state, but for the frames since power-on and the generator that sets the timer."""
    state = ale.cloneState().serialize()
    paddles_and_mode, console = state[:8] + state[12:24], state[28:]
    return paddles_and_mode + _GENERATOR.sub(b"", console)
