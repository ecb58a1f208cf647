"""The instructions with which each target multiplies narrow matrices, the quickest first.

Any other product runs in its operands' own float.
"""

from __future__ import annotations

from typing import NamedTuple

from symfx.util.dtypes import HALF


class MatmulInstruction(NamedTuple):
    """An instruction that multiplies narrow operands exactly, and adds the products in `sum_dtype`."""

    name: str
    """The type of its operands."""

    dtype: str
    """The dtype in which a graph holds them."""

    sum_dtype: str

    largest_code: int = 0
    """The largest integer code that an operand may have, or 0 if it takes no codes."""

    largest_sum: int = 0
    """The largest sum of codes that its accumulator holds exactly."""

    least_flush_every: int = 0
    """The fewest terms that it is worth, or possible, to add before the accumulator is flushed."""

    holds_least: bool = False
    """Whether it also takes the code `-largest_code - 1`."""

    significant_bits: int = 0
    """If it takes floats, how many significant bits they may have."""

    least_step: int = -133
    """The exponent of the least of those floats."""

    top: int = 128
    """They lie below two to this power."""

    rescales: bool = False
    """Whether each tensor is first scaled, by the power of two that puts its peak at the top."""


INT8_QUADS = MatmulInstruction("int8", "int16", "int32", 2**7 - 1, 2**31 - 1, 32, holds_least=True)
INT16_PAIRS = MatmulInstruction("int16", "int16", "int32", 2**15 - 1, 2**31 - 1, 32)
BFLOAT16_PAIRS = MatmulInstruction("bfloat16", "float32", "float32", significant_bits=8)
TENSOR_CORES = MatmulInstruction("float16", HALF, "float32", 2**11, 2**24 - 2**11, 16)
BFLOAT16_CORES = MatmulInstruction("bfloat16", HALF, "float32", significant_bits=8)
FLOAT16_CORES = MatmulInstruction(
    "float16", HALF, "float32", significant_bits=11, least_step=-24, top=16
)

CPU_FEATURES = {
    INT8_QUADS: ("avx512vnni", "avxvnni"),
    INT16_PAIRS: (),
    BFLOAT16_PAIRS: ("avx512bf16",),
}
"""For each of the CPU's instructions, the features of which it needs one, if it needs any."""

CUDA_CAPABILITIES = {
    (8, 0): [TENSOR_CORES, BFLOAT16_CORES, FLOAT16_CORES],
    (7, 5): [TENSOR_CORES, FLOAT16_CORES, FLOAT16_CORES._replace(rescales=True)],
}
"""The instructions of a GPU from each compute capability on, the newest first.

FP8 and FP4 instructions are left out, since Hopper's add with fewer bits than float32 has.
"""


def matmul_instructions(device: str) -> list[MatmulInstruction]:
    """The instructions that a device has."""
    if device == "cuda":
        from .cuda.device import get_device

        capability = get_device().capability
        return next((own for least, own in CUDA_CAPABILITIES.items() if capability >= least), [])
    from .cpu.host import has

    return [own for own, needs in CPU_FEATURES.items() if not needs or any(map(has, needs))]


def matmul_instruction(device: str) -> MatmulInstruction | None:
    """The instruction that takes a device's widest codes, or None if it has none for codes."""
    for_codes = [own for own in matmul_instructions(device) if own.largest_code]
    return max(for_codes, key=lambda own: own.largest_code, default=None)
