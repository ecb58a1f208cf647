"""Helpers that several test files share."""

import os
import subprocess
import sys
from fractions import Fraction
from math import ceil, floor, trunc
from pathlib import Path

import numpy as np

import symfx as sx
import symfx.tensor as T

ROOT = Path(__file__).resolve().parent.parent


def symbolic(array, name=None):
    """An input for arrays of this dtype and rank."""
    array = np.asarray(array)
    return T.TensorType(array.dtype, [None] * array.ndim)(name)


def run(build, *arrays, device="cpu"):
    inputs = [symbolic(array) for array in arrays]
    return sx.function(inputs, build(*inputs), device=device, on_unused_input="ignore")(*arrays)


def environment(**settings):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path} | {key: str(value) for key, value in settings.items()}


def python(*args, cwd=ROOT, **settings):
    """Run Python in another process, with more environment variables."""
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, cwd=cwd, env=environment(**settings), capture_output=True, text=True
    )


def output_of(*args, **settings):
    result = python(*args, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


INTEGER_ROUNDINGS = {
    "even": round,
    "away": lambda x: floor(abs(x) + Fraction(1, 2)) * (1 if x > 0 else -1),
    "zero": trunc,
    "up": ceil,
    "down": floor,
}


def fixed_point(
    values, bits, frac_bits, signed=True, rounding="even", overflow="saturate", symmetric=False
):
    """Fixed-point rounding of finite values, in exact arithmetic."""
    high = 2 ** (bits - signed) - 1
    low = -high if symmetric else high + 1 - 2**bits

    def one(value):
        code = INTEGER_ROUNDINGS[rounding](Fraction(float(value)) * Fraction(2) ** frac_bits)
        code = (code - low) % 2**bits + low if overflow == "wrap" else min(max(code, low), high)
        return code * 2.0**-frac_bits

    values = np.asarray(values)
    return np.vectorize(one, otypes=[values.dtype])(values)
