"""Checks of exported files, by other programs than symfx."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal


def executed(path, *arguments):
    """The outputs in onnxruntime, and in QONNX's executor."""
    runtime = pytest.importorskip("onnxruntime")
    wrapper = pytest.importorskip("qonnx.core.modelwrapper").ModelWrapper(str(path))
    feeds = {x.name: a for x, a in zip(wrapper.graph.input, arguments, strict=True)}
    results = pytest.importorskip("qonnx.core.onnx_exec").execute_onnx(wrapper, feeds)
    in_order = [results[y.name] for y in wrapper.graph.output]
    return runtime.InferenceSession(str(path)).run(None, feeds), in_order


def check_integer_layer(file):
    """What a hardware model would do: multiply and add codes, shift, and saturate."""
    assert json.loads(file["@manifest"].tobytes())["version"] == 1
    x, w, b, z = (
        file[f"{n}/codes"] for n in ("W1.input", "W1.weight", "b1.bias", "W1.preactivation")
    )
    assert x.dtype == w.dtype == "int8" and file["W1.weight/scale"] == 1 / 32
    assert_array_equal(
        z, np.clip(np.rint((x.astype(int) @ w + 32 * b.astype(int)) / 32), -128, 127)
    )
    assert_array_equal(x, np.clip(np.rint(file["input/0"] * 32), -128, 127))
