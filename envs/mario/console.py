"""The emulator, and what the game's memory says about Mario himself."""

from typing import Any, Literal

from gym_super_mario_bros import SuperMarioBrosEnv

A, B, LEFT, RIGHT = 0x01, 0x02, 0x40, 0x80
FRAMES_PER_PRESS = 8

Ending = Literal["dead", "flag"]

_ENEMY_KINDS = slice(0x16, 0x1B)
_BOWSER, _FLAGPOLE = 0x2D, 0x31


def position(ram: Any) -> tuple[int, int]:
    """In pixels: x from the level's start, y down from the top of the screen."""
    return ram[0x6D] * 256 + ram[0x86], (ram[0xB5] - 1) * 256 + ram[0xCE]


def is_on_ground(ram: Any) -> bool:
    return ram[0x1D] == 0


def ending(ram: Any) -> Ending | None:
    """The same conditions that end an episode of gym-super-mario-bros."""
    is_dying, is_below_screen = ram[0x0E] in (6, 11), ram[0xB5] > 1
    if is_dying or is_below_screen:
        return "dead"
    is_climbing, is_world_over = ram[0x1D] == 3, ram[0x770] == 2
    if is_world_over or (is_climbing and {_BOWSER, _FLAGPOLE} & set(ram[_ENEMY_KINDS])):
        return "flag"
    return None


class Console:
    """One emulator at the start of a level. It releases the GIL while it runs a frame."""

    def __init__(self, level: tuple[int, int], screen: bool) -> None:
        self._game = SuperMarioBrosEnv(target=level)
        self._game.reset()
        self.ram = memoryview(self._game.ram)
        self.screen = self._game.screen
        if not screen:
            # The game's own flags for "screen off" and "do not wait for sprite 0". They nearly double the speed.
            self.ram[0x774], self.ram[0x722] = 1, 0

    def press(self, buttons: int, held: int) -> bytes:
        """Hold `buttons` for a turn, after `held`, or until the level ends. Returns each frame's buttons."""
        frames = [buttons] * FRAMES_PER_PRESS
        if held & A and is_on_ground(self.ram):
            frames[0] &= ~A  # The game starts a jump only on a new press.
        for count, frame in enumerate(frames, start=1):
            self.play(bytes([frame]))
            if ending(self.ram):
                return bytes(frames[:count])
        return bytes(frames)

    def play(self, frames: bytes) -> None:
        for buttons in frames:
            self._game._frame_advance(buttons)  # `step` would also compute a reward that snapshots make stale.

    def save(self) -> object:
        return self._game.dump_state()

    def load(self, snapshot: object) -> None:
        self._game.load_state(snapshot)
