"""Helpers that several test files share."""

import importlib.util
import os
import shutil
import subprocess
import sys
from fractions import Fraction
from math import ceil, floor, trunc
from pathlib import Path

import numpy as np
import pytest
from gfloat import RoundMode

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / "tests" / "tools"
SAMPLES = ROOT / "tests" / "release" / "samples"


def symbolic(array, name=None):
    """An input for arrays of this dtype and rank."""
    array = np.asarray(array)
    return T.TensorType(array.dtype, [None] * array.ndim)(name)


def run(build, *arrays, device="cpu", lazy=False):
    inputs = [symbolic(array) for array in arrays]
    return sx.function(inputs, build(*inputs), device=device, on_unused_input="ignore", lazy=lazy)(
        *arrays
    )


def environment(**settings):
    path = os.pathsep.join(
        filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    )
    return os.environ | {"PYTHONPATH": path} | {key: str(value) for key, value in settings.items()}


def python(*args, cwd=ROOT, **settings):
    """Run Python in another process, with more environment variables."""
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, cwd=cwd, env=environment(**settings), capture_output=True, text=True
    )


def output_of(*args, **settings):
    result = python(*args, **settings)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]
    return result.stdout


def vgpu():
    """What to put before a command, so that it finds the stand-in CUDA driver."""
    if sys.platform != "linux" or not (shutil.which("gcc") and shutil.which("g++")):
        pytest.skip("vgpu needs Linux, gcc and g++")
    if importlib.util.find_spec("numba_cuda") is None:
        pytest.skip("vgpu needs numba-cuda: pip install '.[cuda]'")
    return [sys.executable, ROOT / "tests" / "vgpu" / "run"]


def under_vgpu(*args, **settings):
    return output_of(vgpu()[1], sys.executable, *args, **settings)


def write_table(path):
    """Three classes that are easy to tell apart."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=90)
    np.savez(path, x=rng.normal(size=(90, 3)) + 4 * np.eye(3)[y], y=y)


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


GFLOAT_MODES = {
    "even": RoundMode.TiesToEven,
    "away": RoundMode.TiesToAway,
    "zero": RoundMode.TowardZero,
    "up": RoundMode.TowardPositive,
    "down": RoundMode.TowardNegative,
}


def small_model(precision, device, conv=False, lazy=False):
    """(train, predict, arguments of train) of two layers with momentum."""
    layers = [nn.ConvMaxout(3, 2, 3, pad=1, pool=3, pool_stride=2)] if conv else [nn.Maxout(20, 2)]
    shape = (2, 6, 6) if conv else (40,)
    model, rng = nn.Sequential(shape, [*layers, nn.Softmax(4)], seed=0), np.random.default_rng(0)
    model.weights[1].set_value(rng.normal(0, 0.3, model.weights[1].get_value().shape))
    data = np.float32(rng.normal(size=(8, *shape))), np.int32(rng.integers(4, size=8))
    x, y = symbolic(data[0], "x"), T.ivector("y")
    loss = T.nnet.categorical_crossentropy(model(x), y).mean()
    updates = optim.momentum(loss, model.params, 0.1)
    train = sx.function([x, y], loss, updates, precision=precision, device=device, lazy=lazy)
    return train, sx.function([x], model(x), precision=precision, device=device, lazy=lazy), data


def slopes(f, x):
    """Central differences of a NumPy function, in float64."""
    x = np.float64(x)
    nudges = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(f(x + d) - f(x - d)) / 2e-6 for d in nudges], x.shape)


def only_on_cuda():
    """Skip the calling module, unless the tests run on CUDA."""
    if os.environ.get("SYMFX_TEST_DEVICE") != "cuda":
        pytest.skip("they run in test_cuda.py", allow_module_level=True)


def whole_numbers(*shape):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-8, 9, shape).astype("float32")
