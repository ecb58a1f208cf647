"""What stands for each name in Theano's modules of layers and of linear algebra."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import symfx.tensor as T
from symfx.compat import adapters, layers, op_makers, signatures
from symfx.compat.adapters import adapted
from symfx.compat.op_makers import class_of
from symfx.compat.promotion import promoting

Names = dict[str, Any]
"""The contents of one module."""


def public(module: ModuleType) -> Names:
    """The public names of a module, without its submodules, which have their own entries."""
    found = {name: getattr(module, name) for name in module.__all__}
    return {name: x for name, x in found.items() if not isinstance(x, ModuleType)}


def nnet() -> Names:
    """The names in `nnet`."""
    conv2d_transpose = adapted(
        T.nnet.abstract_conv.conv2d_grad_wrt_inputs,
        input="output_grad",
        output_shape="input_shape",
        input_dilation="subsample",
    )
    return {
        **public(T.nnet),
        "Softmax": class_of(T.nnet.softmax),
        "softmax_graph": T.nnet.softmax,
        "binary_crossentropy": promoting(T.nnet.binary_crossentropy, count=2),
        "batch_normalization": layers.batch_normalization,
        "conv2d_grad_wrt_inputs": T.nnet.abstract_conv.conv2d_grad_wrt_inputs,
        "conv2d_transpose": conv2d_transpose,
        "crossentropy_softmax_1hot": layers.crossentropy_softmax_1hot,
        "crossentropy_softmax_1hot_with_bias": layers.crossentropy_softmax_1hot_with_bias,
        "crossentropy_categorical_1hot": T.nnet.categorical_crossentropy,
        "logsoftmax": adapted(T.nnet.logsoftmax, c="x"),
        "relu": layers.relu,
        "separable_conv2d": layers.separable_conv2d,
        "sigmoid_binary_crossentropy": layers.sigmoid_binary_crossentropy,
        "softmax": adapted(T.nnet.softmax, c="x"),
        "softmax_with_bias": layers.softmax_with_bias,
        "ultra_fast_sigmoid": layers.ultra_fast_sigmoid,
    }


def nlinalg() -> Names:
    """The names in `nlinalg`."""
    return {
        **{
            name: getattr(T.linalg, name)
            for name in ("det", "eigh", "matrix_dot", "matrix_power", "pinv", "qr", "svd", "trace")
        },
        "Det": class_of(T.linalg.det),
        "MatrixInverse": class_of(T.linalg.inv),
        "alloc_diag": T.diag,
        "diag": T.diag,
        "extract_diag": T.diagonal,
        "matrix_inverse": T.linalg.inv,
        "norm": T.linalg.norm,
    }


def abstract_conv() -> Names:
    """The names in `abstract_conv`."""
    return {
        **public(T.nnet.abstract_conv),
        "bilinear_upsampling": layers.bilinear_upsampling,
        "conv2d": signatures.abstract_conv2d,
        "get_conv_output_shape": layers.get_conv_output_shape,
        "get_conv_shape_1axis": layers.get_conv_shape_1axis,
        "separable_conv2d": layers.separable_conv2d,
        "AbstractConv2d": adapters.convolution_class(2),
        "AbstractConv2d_gradInputs": adapters.convolution_class(2, wrt="inputs"),
        "AbstractConv2d_gradWeights": adapters.convolution_class(2, wrt="weights"),
        "AbstractConv3d": adapters.convolution_class(3),
        "AbstractConv3d_gradInputs": adapters.convolution_class(3, wrt="inputs"),
        "AbstractConv3d_gradWeights": adapters.convolution_class(3, wrt="weights"),
    }


def pool() -> Names:
    """The names in `pool`."""
    old_keywords = {"ds": "ws", "st": "stride", "padding": "pad"}
    pool_2d = adapted(T.signal.pool.pool_2d, **old_keywords)
    pool_3d = adapted(T.signal.pool.pool_3d, **old_keywords)
    return {
        "Pool": op_makers.PoolOp,
        "max_pool_2d": pool_2d,
        "max_pool_2d_same_size": signatures.max_pool_2d_same_size,
        "pool_2d": pool_2d,
        "pool_3d": pool_3d,
    }


def slinalg() -> Names:
    """The names in `slinalg`."""
    solving = class_of(op_makers.solve, "A_structure", "lower")
    return {
        **public(T.slinalg),
        "Cholesky": class_of(T.linalg.cholesky, "lower"),
        "Solve": solving,
        "cholesky": T.linalg.cholesky,
        "kron": T.linalg.kron,
        "solve_lower_triangular": solving("lower_triangular"),
        "solve_upper_triangular": solving("upper_triangular"),
    }
