"""Loads and stores, for lanes that lie in memory in any way."""

from __future__ import annotations

import numpy as np

from ..host import register_lanes
from .builder import TYPES, FunctionBuilder, Value, constant, type_of


def pointer_to(builder: FunctionBuilder, pointer: Value, index: Value, dtype: str) -> Value:
    """The address of an element of `dtype`, or a vector of addresses."""
    text = f"getelementptr {TYPES[dtype]}, {pointer.typed}, {index.typed}"
    return builder.emit(text, "pointer", index.lanes)


def _read(builder: FunctionBuilder, pointer: Value, offset: int, dtype: str, lanes: int) -> Value:
    place = pointer_to(builder, pointer, constant(offset, "int64"), dtype) if offset else pointer
    return builder.emit(f"load {type_of(dtype, lanes)}, {place.typed}, align 1", dtype, lanes)


def _write(builder: FunctionBuilder, pointer: Value, offset: int, value: Value) -> None:
    if offset:
        pointer = pointer_to(builder, pointer, constant(offset, "int64"), value.dtype)
    builder.do(f"store {value.typed}, {pointer.typed}, align 1")


def load(builder: FunctionBuilder, pointer: Value, index: Value, dtype: str) -> Value:
    """Load `pointer[index]` in each lane."""
    offsets = index.offsets
    place = pointer_to(builder, pointer, index._replace(offsets=()), dtype)
    if index.lanes:
        result = Value("poison", dtype, index.lanes)
        arguments = [place, _alignment(dtype), _all_lanes(builder, index), result]
        text = builder.call(
            f"llvm.masked.gather.{result.suffix}.v{index.lanes}p0", result, arguments
        )
        return builder.emit(text, dtype, index.lanes)
    if offsets == tuple(range(len(offsets))):
        return _read(builder, place, 0, dtype, len(offsets))

    size, windows = _windows(offsets)
    if 2 * len(windows) > len(offsets):
        return builder.from_lanes([_read(builder, place, n, dtype, 0) for n in offsets])
    result = Value("poison", dtype, len(offsets))
    for start, sources in windows:
        result = builder.with_lanes(result, _read(builder, place, start, dtype, size), sources)
    return result


def _windows(offsets: tuple[int, ...]) -> tuple[int, list[tuple[int, dict[int, int]]]]:
    """Cover the offsets with vectors of adjacent elements, none of which reaches beyond them.

    Returns the size of those windows. For each it gives the start, and the element for each lane.
    """
    end = max(offsets) + 1
    size = min(register_lanes(), end - min(offsets))
    windows = []
    for first in range(0, len(offsets), register_lanes()):  # A shuffle fills one register.
        pending = dict(enumerate(offsets[first : first + register_lanes()], first))
        while pending:
            start = min(*pending.values(), end - size)
            sources = {lane: n - start for lane, n in pending.items() if n < start + size}
            pending = {lane: n for lane, n in pending.items() if lane not in sources}
            windows.append((start, sources))
    return size, windows


def store(builder: FunctionBuilder, pointer: Value, index: Value, value: Value) -> None:
    """Set `pointer[index]` in each lane."""
    offsets = index.offsets
    place = pointer_to(builder, pointer, index._replace(offsets=()), value.dtype)
    value = builder.spread(value, index.width)
    if index.lanes:
        arguments = [value, place, _alignment(value.dtype), _all_lanes(builder, index)]
        name = f"llvm.masked.scatter.{value.suffix}.v{index.lanes}p0"
        builder.do(builder.call(name, None, arguments))
        return
    distinct = tuple(dict.fromkeys(offsets))  # Only the last lane may be repeated.
    if offsets == tuple(range(len(offsets))):
        _write(builder, place, 0, value)
    elif distinct == tuple(range(len(distinct))):
        _write(builder, place, 0, builder.shuffle(distinct, value))
    else:
        for lane, offset in enumerate(distinct):
            _write(builder, place, offset, builder.lane(value, lane))


def _alignment(dtype: str) -> Value:
    return constant(np.dtype(dtype).itemsize, "int32")


def _all_lanes(builder: FunctionBuilder, index: Value) -> Value:
    return builder.spread(constant(1, "bool"), index.lanes)


def transpose(
    builder: FunctionBuilder,
    source: Value,
    source_pitch: Value,
    target: Value,
    pitch: Value,
    dtype: str,
) -> None:
    """Set `target[k, j] = source[j, k]` in a square whose side fills a register."""
    n = register_lanes(dtype)

    def line(corner: Value, number: int, pitch: Value) -> Value:
        offset = builder.binary("mul", pitch, constant(number, "int64"))
        return pointer_to(builder, corner, offset, dtype)

    lines = [_read(builder, line(source, j, source_pitch), 0, dtype, n) for j in range(n)]
    # Each round interleaves the lower halves of two lines, and their upper halves.
    half = n // 2
    zips = [[start + i // 2 + n * (i % 2) for i in range(n)] for start in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(lines[:half], lines[half:], strict=True)
        lines = [builder.shuffle(lanes, a, b) for a, b in pairs for lanes in zips]
    for k, vector in enumerate(lines):
        _write(builder, line(target, k, pitch), 0, vector)
