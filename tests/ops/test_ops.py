import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
from symfx import ops
from symfx.ops import scaling

from tools.op_table import TABLE, arguments, finite_differences
from tools.support import symbolic


@pytest.mark.parametrize("name", TABLE)
def test_value_and_gradient(name, device):
    row, rng = TABLE[name], np.random.default_rng(0)
    inputs = [symbolic(a) for a in arguments(row, 1, rng)]
    output = row.build(*inputs)
    seed = output.type("seed")
    differentiable = row.gradient and output.dtype.startswith("float")
    floats = [i for i, x in enumerate(inputs) if differentiable and x.dtype.startswith("float")]
    grads = sx.grad(None, [inputs[i] for i in floats], None, "ignore", {output: seed})
    f = sx.function([*inputs, seed], [output, *grads], device=device, on_unused_input="ignore")

    # Each extent that is literal costs a compilation, which is slow without a real GPU.
    for n in [n for n in ((5, 0) if device == "cuda" else (5, 1, 0)) if n >= row.least]:
        arrays = arguments(row, n, rng)
        with np.errstate(all="ignore"):
            expected = np.asarray(row.oracle(*arrays))
        weights = rng.uniform(-1, 1, expected.shape).astype(output.dtype)
        value, *slopes = f(*arrays, weights)
        assert (value.dtype, value.shape) == (output.dtype, expected.shape)
        assert value.dtype == expected.dtype
        if expected.dtype.kind == "f":
            tolerance = 40 * np.finfo(value.dtype).eps
            assert_allclose(value, expected, rtol=tolerance, atol=tolerance)
        else:
            assert_array_equal(value, expected)
        for i, slope in zip(floats, slopes, strict=True):
            assert (slope.dtype, slope.shape) == (arrays[i].dtype, arrays[i].shape)
            assert_allclose(
                slope, finite_differences(row.oracle, arrays, i, weights), rtol=1e-4, atol=2e-5
            )


def concrete_ops(base):
    for cls in (cls for cls in base.__subclasses__() if cls.__module__.startswith("symfx")):
        yield from concrete_ops(cls) if cls.__subclasses__() else [cls]


def test_the_table_covers_every_op():
    used = set()
    for row in TABLE.values():
        inputs = [symbolic(a) for a in arguments(row, 2, np.random.default_rng(0))]
        output = row.build(*inputs)
        grads = sx.grad(None, inputs * row.gradient, None, "ignore", {output: output})
        graph = sx.to_networkx([output, *grads])
        used |= {node.op for node in graph if isinstance(node, sx.Apply)}
    # These have tests of their own, since they keep state or have no value to compare.
    elsewhere = {ops.RandomBits, ops.RunTime, ops.Overflow, ops.Record, ops.RangeUpdate}
    elsewhere |= {ops.Pad, ops.Patches, ops.Flip, ops.Contiguous}  # parts of convolutions
    elsewhere |= {ops.Encode, ops.Decode, ops.CodeDot, ops.JoinLimbs}  # see test_integer_matmul.py
    elsewhere |= {ops.NarrowDot, ops.BlockValues}  # see test_instructions.py
    elsewhere |= {ops.Accumulated, ops.OrderedDot}  # see test_accumulators.py
    elsewhere |= {ops.TensorCoreDot, ops.Binade, ops.Unmark, ops.Elements}  # see test_datapaths.py
    elsewhere |= {ops.nnet.NearestInt64}  # a part of softmax
    elsewhere |= {ops.Rotate}  # see test_recipes.py
    elsewhere |= {ops.RunSums, ops.ShiftToTop}  # see test_spreading.py and test_tensor_cores.py
    elsewhere |= {ops.Solve, ops.Fourier, ops.UnroundedDot, ops.External}  # see test_library.py
    elsewhere |= {ops.NamedProduct, ops.AsData}  # see test_layers.py and test_library.py
    elsewhere |= {ops.UsedAs}  # see test_torch_precision.py
    elsewhere |= {ops.Require, ops.StepDraw}  # see test_random.py and test_scan.py
    elsewhere |= {ops.MaxOrZero}  # see test_stabilise.py
    elsewhere |= {ops.Divide, ops.Exchange}  # see test_parallel.py
    elsewhere |= {ops.Half, ops.Dither, *(x for x in vars(scaling).values() if isinstance(x, type))}
    # That of symfx.torch exists only once PyTorch's tests have been collected, and is tested there.
    elsewhere |= {x for x in concrete_ops(ops.Primitive) if x.__module__ == "symfx.torch.sizes"}
    assert set(concrete_ops(ops.Primitive)) - elsewhere <= {type(op) for op in used}
    assert {op for op in vars(ops).values() if isinstance(op, ops.Elemwise)} <= used
