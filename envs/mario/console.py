"""The emulator, and what the game's memory says about Mario himself."""

import functools
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gym_super_mario_bros import SuperMarioBrosEnv
from gym_super_mario_bros._roms import smb1_rom_path

from nibble.envs.mario.processor import RAM_BYTES, STATE_BYTES, run_frame, run_frames, switched_on

A, B, DOWN, LEFT, RIGHT = 0x01, 0x02, 0x20, 0x40, 0x80
FRAMES_PER_PRESS = 8
WATER = 0  # A kind of area.

Ending = Literal["dead", "flag", "warp"]
Area = tuple[int, int]

_ROUTINE = 0x0E  # Which of the game's routines moves Mario.
_PIPE_DOWN, _POLE_SLIDE, _WALK_OFF, _IN_CONTROL = 3, 4, 5, 8
_DYING, _ENTERING_PIPE = (6, 11), (2, _PIPE_DOWN)
_WATCHED = _ROUTINE, 0xB5, 0x770, 0x1D, 0x6D6  # All that `ending` reads.
_LONGEST_PIPE = 1000  # Frames.


def x_of(page: int, offset: int) -> int:
    """A wrong path in a maze sends everything back four pages, which can be to before the first."""
    return _signed(page) * 256 + offset


def position(ram: Any) -> tuple[int, int]:
    """In pixels: x from the area's start, y down from the top of the screen."""
    return x_of(ram[0x6D], ram[0x86]), (ram[0xB5] - 1) * 256 + ram[0xCE]


def velocity(ram: Any) -> tuple[int, int]:
    """Rightwards in sixteenths of a pixel a frame, and downwards in pixels."""
    return _signed(ram[0x57]), _signed(ram[0x9F])


def area(ram: Any) -> Area:
    """Its kind (water, overground, underground or castle), and its number among those. Pipes lead between areas."""
    return ram[0x74E], ram[0x74F]


def screen_left(ram: Any) -> int:
    return x_of(ram[0x71A], ram[0x71C])


def is_on_ground(ram: Any) -> bool:
    return ram[0x1D] == 0


def motion(ram: Any) -> str:
    return "ground" if is_on_ground(ram) else "rising" if velocity(ram)[1] < 0 else "falling"


def is_in_water(ram: Any) -> bool:
    return area(ram)[0] == WATER


def ending(ram: Any) -> Ending | None:
    is_below_screen = ram[0xB5] > 1
    if ram[_ROUTINE] in _DYING or is_below_screen:
        return "dead"
    has_axe, is_on_pole = ram[0x770] == 2, ram[_ROUTINE] == _POLE_SLIDE and ram[0x1D] == 3
    if has_axe or is_on_pole or ram[_ROUTINE] == _WALK_OFF:  # Touching the pole's very foot skips the slide.
        return "flag"
    is_in_warp_zone = ram[0x6D6] != 0
    return "warp" if is_in_warp_zone and ram[_ROUTINE] == _PIPE_DOWN else None


class Console:
    """The game at the start of a level, with the screen off. It releases the GIL while it runs a frame."""

    def __init__(self, level: tuple[int, int]) -> None:
        self._memory = _at_start(level).copy()
        self.ram = memoryview(self._memory)[:RAM_BYTES]
        self._turn_screen_off()

    def press(self, buttons: int, held: int) -> bytes:
        """Hold `buttons` for 8 frames, after `held`, or until the level ends. Returns each frame's buttons.

        A pipe takes no input, so the press that enters one lasts until Mario is out of it.
        """
        must_let_go = held & A and (is_on_ground(self.ram) or is_in_water(self.ram))  # Only a new press starts a jump.
        frames, count = bytes([buttons & ~A if must_let_go else buttons] + [buttons] * (FRAMES_PER_PRESS - 1)), 0
        while count < len(frames):
            count += run_frames(self._memory, frames[count:], _WATCHED)
            if ending(self.ram):
                return frames[:count]
            if self.ram[_ROUTINE] in _ENTERING_PIPE:
                return frames[:count] + self._pass_pipe()
        return frames

    def play(self, frames: bytes) -> None:
        for buttons in frames:
            run_frame(self._memory, buttons)

    def save(self) -> bytes:
        """It begins with the RAM."""
        return self._memory[:STATE_BYTES].tobytes()

    def load(self, snapshot: bytes) -> None:
        memoryview(self._memory)[:STATE_BYTES] = snapshot

    def _pass_pipe(self) -> bytes:
        for count in range(1, _LONGEST_PIPE):
            self.play(b"\0")
            if self.ram[_ROUTINE] == _IN_CONTROL:
                self._turn_screen_off()  # The new area turned it on.
                return bytes(count)
        raise RuntimeError(f"Mario entered a pipe, and was not out of it after {_LONGEST_PIPE} frames")

    def _turn_screen_off(self) -> None:
        """The game's own flags for "screen off" and "do not wait for sprite 0", which spare it a busy wait."""
        self.ram[0x774], self.ram[0x722] = 1, 0


class Screen:
    """nes-py's whole console at the start of a level, for pictures."""

    def __init__(self, level: tuple[int, int]) -> None:
        self._game = SuperMarioBrosEnv(target=level)
        self._game.reset()

    def play(self, frames: bytes) -> None:
        for buttons in frames:
            self._game._frame_advance(buttons)  # `step` would cut the passage through a pipe short.

    def picture(self) -> np.ndarray:
        return np.array(self._game.screen)


@functools.cache
def _at_start(level: tuple[int, int]) -> np.ndarray:
    """gym-super-mario-bros knows the way through the title screen to a level. Our processor follows it there."""
    memory = switched_on(Path(smb1_rom_path()).read_bytes())

    class Followed(SuperMarioBrosEnv):
        def _frame_advance(self, action: int) -> None:
            memory[:RAM_BYTES] = self.ram  # With what it has written there.
            super()._frame_advance(action)
            run_frame(memory, action)

    Followed(target=level).close()
    return memory


def _signed(byte: int) -> int:
    return byte - 256 if byte > 127 else byte
