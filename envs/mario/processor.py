"""The NES without its picture: the processor, and the few moments of a frame that Super Mario Bros. can notice.

nes-py spends nearly all of a frame on pixels, and on the processor's wait for the next one. This skips both. It keeps
nes-py's timing to the cycle, as a frame ends while the game is still at work, so both leave the same bytes in memory.
"""

import numpy as np
from numba import njit

RAM_BYTES = 0x800
_REGISTERS = 20
STATE_BYTES = RAM_BYTES + 8 * _REGISTERS
"""The start of the memory, which is all that changes: the RAM, and after it the registers."""
_A, _X, _Y, _CARRY, _OVERFLOW, _ZERO, _SIGN, _PC, _SP, _CYCLE, _END = range(11)
_EVENT, _DUE, _IS_ODD, _CONTROL, _IS_DARK, _STATUS, _PAD, _TILE_AT, _TILE = range(11, _REGISTERS)

_STACK, _TILES, _ROM, _INTERRUPT, _RESET = 0x100, 0x6000, 0x8000, 0xFFFA, 0xFFFC
_FRAME_CYCLES = 29781
# The picture chip makes 3 dots a cycle. These are the dots at which a frame's events fall.
_CLEARED, _SHORTENED, _STATUS_BAR_DRAWN, _BLANK, _FRAME_DOTS = 1, 340, 10660, 82523, 89342

_IMPLIED, _IMMEDIATE, _PAGE, _PAGE_X, _PAGE_Y, _ABSOLUTE, _ABSOLUTE_X, _ABSOLUTE_Y, _THROUGH_X, _THROUGH_Y = range(10)
_MODE_CYCLES = 2, 2, 3, 4, 4, 4, 4, 4, 6, 5
_ORA, _AND, _EOR, _ADC, _STA, _LDA, _CMP, _SBC, _ASL, _ROL, _LSR, _ROR, _STX, _LDX, _DEC, _INC = range(16)
_BRANCH, _BIT, _JMP, _JMP_THROUGH, _STY, _LDY, _CPY, _CPX, _JSR, _RTS, _RTI, _PHA, _PLA, _CLC, _SEC = range(16, 31)
_INX, _INY, _DEX, _DEY, _TAX, _TAY, _TXA, _TYA, _TXS, _NOP, _UNUSED = range(31, 42)


def _decode(code: int) -> tuple[int, int]:
    """An opcode's operation and addressing mode. Most have the bits `ooo mmm gg`: operation, mode and group."""
    alone = {0x60: _RTS, 0x40: _RTI, 0x48: _PHA, 0x68: _PLA, 0x18: _CLC, 0x38: _SEC, 0xE8: _INX, 0xC8: _INY}
    alone |= {0xCA: _DEX, 0x88: _DEY, 0xAA: _TAX, 0xA8: _TAY, 0x8A: _TXA, 0x98: _TYA, 0x9A: _TXS}
    alone |= {
        0x0A: _ASL,
        0x2A: _ROL,
        0x4A: _LSR,
        0x6A: _ROR,
        0x78: _NOP,
        0xD8: _NOP,
    }  # The game has no use for two flags.
    operation, mode, group = code >> 5, code >> 2 & 7, code & 3
    if code in alone:
        return alone[code], _IMPLIED
    if code == 0x20:
        return _JSR, _ABSOLUTE
    if code & 0x1F == 0x10:
        return _BRANCH, _IMMEDIATE
    if group == 1:
        modes = _THROUGH_X, _PAGE, _IMMEDIATE, _ABSOLUTE, _THROUGH_Y, _PAGE_X, _ABSOLUTE_Y, _ABSOLUTE_X
        return _ORA + operation, modes[mode]
    if group == 3 or not (mode % 2 or code in (0xA0, 0xA2, 0xC0, 0xE0)):
        return _UNUSED, _IMPLIED
    operation += _ASL if group == 2 else _BRANCH
    indexed = (_PAGE_Y, _ABSOLUTE_Y) if operation in (_STX, _LDX) else (_PAGE_X, _ABSOLUTE_X)
    return operation, {0: _IMMEDIATE, 1: _PAGE, 3: _ABSOLUTE, 5: indexed[0], 7: indexed[1]}[mode]


def _cycles(operation: int, mode: int) -> int:
    fixed = {_JMP: 3, _JMP_THROUGH: 5, _JSR: 6, _RTS: 6, _RTI: 6, _PHA: 3, _PLA: 4}
    rewrites = operation in (_ASL, _ROL, _LSR, _ROR, _DEC, _INC) and mode != _IMPLIED
    writes_indexed = (rewrites or operation == _STA) and mode in (_ABSOLUTE_X, _ABSOLUTE_Y, _THROUGH_Y)
    return fixed.get(operation, _MODE_CYCLES[mode] + 2 * rewrites + writes_indexed)


_OPCODES = np.array([(*_decode(code), _cycles(*_decode(code))) for code in range(256)], np.int8)


def switched_on(cartridge: bytes) -> np.ndarray:
    """The whole address space, for an iNES file. The tiles lie where the console has nothing."""
    memory, content = np.zeros(0x10000, np.uint8), np.frombuffer(cartridge, np.uint8, offset=16)
    memory[_ROM:], memory[_TILES:_ROM] = content[:0x8000], content[0x8000:]
    registers = memory[RAM_BYTES:STATE_BYTES].view(np.int64)
    registers[[_PC, _SP, _ZERO, _DUE]] = memory[_RESET:].view("<u2")[0], 0xFD, 1, 1 + _CLEARED
    return memory


@njit(forceinline=True)
def _byte(memory: np.ndarray, at: int) -> int:
    return np.int64(memory[at & 0xFFFF])  # type: ignore[return-value]


@njit(forceinline=True)
def _word(memory: np.ndarray, at: int) -> int:
    return _byte(memory, at) | _byte(memory, at + 1) << 8


@njit(forceinline=True)
def _pass_event(chip: np.ndarray) -> bool:
    """Returns whether it interrupts the processor."""
    event = chip[_EVENT]
    chip[_EVENT] = (event + 1) % 4
    if event == 0:
        chip[_STATUS] = 0
        chip[_DUE] += _SHORTENED - _CLEARED
    elif event == 1:
        chip[_DUE] += _STATUS_BAR_DRAWN - _SHORTENED - (chip[_IS_ODD] and not chip[_IS_DARK])
    elif event == 2:
        chip[_STATUS] |= 0 if chip[_IS_DARK] else 0x40
        chip[_DUE] += _BLANK - _STATUS_BAR_DRAWN
    else:
        chip[_STATUS] |= 0x80
        chip[_IS_ODD] ^= 1
        chip[_DUE] += _FRAME_DOTS - _BLANK + _CLEARED
    return event == 3 and chip[_CONTROL] >= 0x80


@njit(forceinline=True)
def _read_port(memory: np.ndarray, chip: np.ndarray, port: int) -> int:
    value = 0x40
    if port == 0x2002:
        value, chip[_STATUS] = chip[_STATUS], chip[_STATUS] & 0x40
    elif port == 0x2007:  # The title screen is stored among the tiles.
        value, chip[_TILE] = chip[_TILE], memory[_TILES + (chip[_TILE_AT] & 0x1FFF)]
        chip[_TILE_AT] += 1
    elif port == 0x4016:
        value, chip[_PAD] = 0x40 | chip[_PAD] & 1, chip[_PAD] >> 1
    return value


@njit(forceinline=True)
def _write_port(chip: np.ndarray, port: int, value: int, buttons: int) -> None:
    if port == 0x2000:
        chip[_CONTROL] = value
    elif port == 0x2001:
        chip[_IS_DARK] = value & 0x18 != 0x18
    elif port == 0x2006:
        chip[_TILE_AT] = chip[_TILE_AT] << 8 & 0xFF00 | value
    elif port == 0x4016:
        chip[_PAD] = buttons


@njit(nogil=True, cache=True)
def run_frame(memory: np.ndarray, buttons: int) -> None:
    chip = memory[RAM_BYTES:STATE_BYTES].view(np.int64)
    a, x, y, carry, overflow = chip[_A], chip[_X], chip[_Y], chip[_CARRY], chip[_OVERFLOW]
    zero, sign = chip[_ZERO], chip[_SIGN]  # The results from which those two flags are read.
    pc, sp, cycle, end = chip[_PC], chip[_SP], chip[_CYCLE], chip[_END] + _FRAME_CYCLES
    pause = 0
    while cycle < end:
        if cycle >= pause:
            if chip[_DUE] <= 3 * cycle + 3 and _pass_event(chip):
                memory[_STACK + sp], memory[_STACK + sp - 1] = pc >> 8, pc & 0xFF
                memory[_STACK + sp - 2] = sign & 0x80 | overflow << 6 | 0x24 | (zero == 0) << 1 | carry
                pc, sp, cycle = _word(memory, _INTERRUPT), sp - 3, cycle + 7
            pause = min((chip[_DUE] - 1) // 3, end)
            continue

        code, low = _byte(memory, pc), _byte(memory, pc + 1)
        operation, mode = _OPCODES[code, 0], _OPCODES[code, 1]
        at, pc, began = pc + 1, pc + 2, cycle
        cycle += _OPCODES[code, 2]
        if mode == _IMPLIED:
            pc -= 1
        elif mode == _PAGE:
            at = low
        elif mode == _ABSOLUTE:
            at, pc = _word(memory, at), pc + 1
        elif mode in (_PAGE_X, _PAGE_Y):
            at = low + (x if mode == _PAGE_X else y) & 0xFF
        elif mode == _THROUGH_X:
            at = _word(memory, low + x & 0xFF)
        elif mode != _IMMEDIATE:
            first = _word(memory, low if mode == _THROUGH_Y else at)
            at, pc = first + (x if mode == _ABSOLUTE_X else y) & 0xFFFF, pc + (mode != _THROUGH_Y)
            cycle += operation != _STA and at >> 8 != first >> 8
        value = _byte(memory, at)
        if RAM_BYTES <= at < _ROM:
            if operation in (_STA, _STX, _STY):
                _write_port(chip, at, a if operation == _STA else x if operation == _STX else y, buttons)
                cycle += (514 - began % 2) * (at == 0x4014)  # Copying the sprites holds the processor up.
                continue
            value = _byte(memory, at % RAM_BYTES) if at < 0x2000 else _read_port(memory, chip, at)

        if operation == _LDA:
            a = zero = sign = value
        elif operation == _STA:
            memory[at] = a
        elif operation == _BRANCH:
            flag = code >> 6
            is_set = sign >> 7 if flag == 0 else overflow if flag == 1 else carry if flag == 2 else int(zero == 0)
            if is_set == code >> 5 & 1:
                at = pc + value - (value >> 7 << 8)
                pc, cycle = at, cycle + (1 if at >> 8 == pc >> 8 else 3)
        elif operation == _LDX:
            x = zero = sign = value
        elif operation == _LDY:
            y = zero = sign = value
        elif operation == _STX:
            memory[at] = x
        elif operation == _STY:
            memory[at] = y
        elif operation == _ORA:
            a = zero = sign = a | value
        elif operation == _AND:
            a = zero = sign = a & value
        elif operation == _EOR:
            a = zero = sign = a ^ value
        elif operation in (_ADC, _SBC):
            value ^= 0xFF * (operation == _SBC)
            total = a + value + carry
            overflow, carry = ((a ^ total) & (value ^ total)) >> 7 & 1, total >> 8
            a = zero = sign = total & 0xFF
        elif operation in (_CMP, _CPX, _CPY):
            difference = (a if operation == _CMP else x if operation == _CPX else y) - value
            carry = int(difference >= 0)
            zero = sign = difference & 0xFF
        elif _ASL <= operation <= _ROR:
            value = a if mode == _IMPLIED else value
            if operation <= _ROL:
                value, carry = value << 1 & 0xFF | carry * (operation == _ROL), value >> 7
            else:
                value, carry = value >> 1 | carry * (operation == _ROR) << 7, value & 1
            zero = sign = value
            if mode == _IMPLIED:
                a = value
            else:
                memory[at] = value
        elif operation in (_INC, _DEC):
            memory[at] = zero = sign = value + (1 if operation == _INC else -1) & 0xFF
        elif operation == _BIT:
            zero, sign, overflow = a & value, value, value >> 6 & 1
        elif operation == _JMP:
            if at == pc - 3:  # A jump to itself, in which the game waits for the next frame.
                cycle += max(pause - cycle + 2, 0) // 3 * 3
            pc = at
        elif operation == _JMP_THROUGH:
            pc = _word(memory, at)
        elif operation == _JSR:
            memory[_STACK + sp], memory[_STACK + sp - 1] = pc - 1 >> 8, pc - 1 & 0xFF
            pc, sp = at, sp - 2
        elif operation == _RTS:
            pc, sp = _word(memory, _STACK + sp + 1) + 1, sp + 2
        elif operation == _RTI:
            sign, pc, sp = _byte(memory, _STACK + sp + 1), _word(memory, _STACK + sp + 2), sp + 3
            overflow, zero, carry = sign >> 6 & 1, ~sign & 2, sign & 1
        elif operation == _PHA:
            memory[_STACK + sp], sp = a, sp - 1
        elif operation == _PLA:
            sp += 1
            a = zero = sign = _byte(memory, _STACK + sp)
        elif operation in (_CLC, _SEC):
            carry = int(operation == _SEC)
        elif operation in (_INX, _DEX, _TAX):
            x = zero = sign = a if operation == _TAX else x + (1 if operation == _INX else -1) & 0xFF
        elif operation in (_INY, _DEY, _TAY):
            y = zero = sign = a if operation == _TAY else y + (1 if operation == _INY else -1) & 0xFF
        elif operation in (_TXA, _TYA):
            a = zero = sign = x if operation == _TXA else y
        elif operation == _TXS:
            sp = x
        elif operation != _NOP:
            raise RuntimeError("the game ran an instruction that Super Mario Bros. does not use")
    chip[_A], chip[_X], chip[_Y], chip[_CARRY], chip[_OVERFLOW] = a, x, y, carry, overflow
    chip[_ZERO], chip[_SIGN], chip[_PC], chip[_SP], chip[_CYCLE], chip[_END] = zero, sign, pc, sp, cycle, end


@njit(nogil=True, cache=True)
def run_frames(memory: np.ndarray, frames: bytes, watched: tuple[int, ...]) -> int:
    """Stops after a frame that changes a `watched` byte. Returns how many ran. Threads trade the GIL once a call."""
    before = [memory[at] for at in watched]
    for count, buttons in enumerate(frames):
        run_frame(memory, np.int64(buttons))
        for place, at in enumerate(watched):
            if memory[at] != before[place]:
                return count + 1
    return len(frames)
