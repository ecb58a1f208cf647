"""Theano's modules, old ones included, and what stands for each name in them.

`modules`, at the end, is the table of modules. Each function before it gives the names in one.
"""

from __future__ import annotations

from collections import OrderedDict
from types import ModuleType
from typing import Any

import symfx as sx
import symfx.tensor as T
from symfx.compat import adapters, functions, graphs, operations, scalars
from symfx.compat.adapters import adapted, unavailable
from symfx.compat.flags import config
from symfx.compat.promotion import as_tensor, promoting
from symfx.tensor.inputs import PREFIXES, SHAPES
from symfx.tensor.scan import Updates
from symfx.util import dtypes

Names = dict[str, Any]
"""The contents of one module."""

PROMOTING_ELEMWISE = (
    "add", "and_", "arctan2", "clip", "int_div", "maximum", "minimum", "mod", "mul", "or_", "pow",
    "power", "sub", "true_div", "xor",
)  # fmt: skip
"""The functions whose positional arguments are all promoted by Theano's dtype rules."""

PROMOTING_PRODUCTS = ("batched_dot", "batched_tensordot", "dot", "outer", "tensordot")
"""The functions whose first two arguments are."""

TENSOR_ALIASES = {
    "as_tensor": "as_tensor_variable",
    "bitwise_and": "and_",
    "bitwise_not": "invert",
    "bitwise_or": "or_",
    "bitwise_xor": "xor",
    "div_proxy": "true_div",
    "floor_div": "int_div",
    "largest": "maximum",
    "second": "fill",
    "smallest": "minimum",
    "where": "switch",
}
"""The second names that functions have in `theano.tensor`."""


def _public(module: ModuleType) -> Names:
    """The public names of a module, without its submodules, which have their own entries."""
    found = {name: getattr(module, name) for name in module.__all__}
    return {name: x for name, x in found.items() if not isinstance(x, ModuleType)}


def _graph() -> Names:
    return {
        "Apply": sx.Apply,
        "Constant": sx.Constant,
        "MissingInputError": sx.MissingInputError,
        "Op": sx.Op,
        "Type": T.TensorType,
        "Variable": sx.Variable,
        "inputs": graphs.graph_inputs,
        "is_same_graph": graphs.is_same_graph,
    }


def _gradient() -> Names:
    return {
        **_public(sx.gradient),
        "DisconnectedType": adapters.DisconnectedType,
        "GradientError": sx.GradientError,
        "consider_constant": sx.gradient.zero_grad,
        "disconnected_type": adapters.DisconnectedType(),
        "grad": adapters.grad,
        "grad_not_implemented": sx.gradient.grad_undefined,
        "verify_grad": adapted(sx.verify_grad, "mode", "out_type", "cast_to_output_type"),
    }


def _plurals() -> Names:
    """The functions that make several inputs at once: `matrices`, `ivectors` and so on."""
    names = {}
    for prefix in ("", *PREFIXES):
        for kind in SHAPES:
            plural = "matrices" if kind == "matrix" else f"{kind}s"
            names[prefix + plural] = adapters.several(getattr(T, prefix + kind))
    return names


def _tensor(gradient: Names) -> Names:
    reduction_options = ("acc_dtype", "op", "no_zeros_in_input")
    subtensor_options = ("inplace", "tolerate_inplace_aliasing")
    names = {
        **_public(T),
        **_plurals(),
        # Classes
        "Apply": sx.Apply,
        "Constant": sx.Constant,
        "Elemwise": scalars.TheanoElemwise,
        "Op": sx.Op,
        "TensorConstant": sx.Constant,
        "TensorSharedVariable": sx.SharedVariable,
        "TensorVariable": adapters.TensorVariable,
        "Variable": sx.Variable,
        # Functions with Theano's dtype rules
        **{name: promoting(getattr(T, name)) for name in PROMOTING_ELEMWISE},
        **{name: promoting(getattr(T, name), count=2) for name in PROMOTING_PRODUCTS},
        "as_tensor_variable": as_tensor,
        "concatenate": adapters.concatenate,
        "constant": adapters.constant,
        "stack": adapters.stack,
        "switch": promoting(T.switch, first=1),
        # Functions with Theano's arguments
        "flatten": adapted(T.flatten, outdim="ndim"),
        "grad": gradient["grad"],
        "inc_subtensor": adapted(T.inc_subtensor, *subtensor_options),
        "iround": adapters.iround,
        "mean": adapted(T.mean, *reduction_options),
        "prod": adapted(T.prod, *reduction_options),
        "round": adapters.round_,
        "set_subtensor": adapted(T.set_subtensor, *subtensor_options),
        "sum": adapted(T.sum, *reduction_options),
        # Functions that symfx.tensor lacks
        "consider_constant": gradient["consider_constant"],
        "get_vector_length": adapters.get_vector_length,
        "join": adapters.join,
        "tensor": adapters.tensor,
        "tensor_copy": adapters.tensor_copy,
        "verify_grad": gradient["verify_grad"],
        # Settings, and lists of dtypes
        "config": config,
        "continuous_dtypes": list(dtypes.FLOATS),
        "discrete_dtypes": ["bool", *dtypes.SIGNED, *dtypes.UNSIGNED],
        "float_dtypes": list(dtypes.FLOATS),
        "int_dtypes": list(dtypes.SIGNED),
        "integer_dtypes": [*dtypes.SIGNED, *dtypes.UNSIGNED],
        "uint_dtypes": list(dtypes.UNSIGNED),
    }
    del names["TensorLike"]  # Theano has no such name, and `import *` would bring it in.
    return names | {alias: names[name] for alias, name in TENSOR_ALIASES.items()}


def _compile() -> Names:
    return {
        "Function": functions.TheanoFunction,
        "In": functions.In,
        "Mode": functions.Mode,
        "OpFromGraph": operations.OpFromGraph,
        "Out": functions.Out,
        "Param": functions.Param,
        "SharedVariable": sx.SharedVariable,
        "UnusedInputError": sx.UnusedInputError,
        "as_op": operations.as_op,
        "function": functions.function,
        "get_default_mode": functions.Mode,
        "get_mode": functions.Mode,
        "shared": adapters.shared,
    }


def _scan() -> Names:
    return {
        "clone": adapted(sx.clone, copy_inputs="share_inputs"),
        "equal_computations": graphs.equal_computations,
        "foldl": sx.foldl,
        "foldr": sx.foldr,
        "map": sx.map,
        "reduce": sx.reduce,
        "scan": sx.scan,
        "until": sx.until,
    }


def _scalar() -> Names:
    return {
        "BinaryScalarOp": scalars.ScalarOp,
        "ScalarOp": scalars.ScalarOp,
        "UnaryScalarOp": scalars.ScalarOp,
        "same_out": scalars.same_out,
        "same_out_nocomplex": scalars.same_out,
        "upcast": scalars.same_out,
        "upcast_out": scalars.same_out,
        "upgrade_to_float": scalars.upgrade_to_float,
        "upgrade_to_float_no_complex": scalars.upgrade_to_float,
    }


def _printing() -> Names:
    return {
        "Print": operations.Print,
        "debugprint": graphs.debugprint,
        "pp": graphs.pprint,
        "pprint": graphs.pprint,
        "pydotprint": unavailable("printing.pydotprint"),
    }


def _nnet() -> Names:
    conv2d_transpose = adapted(
        T.nnet.abstract_conv.conv2d_grad_wrt_inputs, input="output_grad", output_shape="input_shape"
    )
    return {**_public(T.nnet), "conv2d_transpose": conv2d_transpose}


def _abstract_conv() -> Names:
    return {
        **_public(T.nnet.abstract_conv),
        "AbstractConv2d": adapters.convolution_class(2),
        "AbstractConv2d_gradInputs": adapters.convolution_class(2, wrt="inputs"),
        "AbstractConv2d_gradWeights": adapters.convolution_class(2, wrt="weights"),
        "AbstractConv3d": adapters.convolution_class(3),
        "AbstractConv3d_gradInputs": adapters.convolution_class(3, wrt="inputs"),
        "AbstractConv3d_gradWeights": adapters.convolution_class(3, wrt="weights"),
    }


def _pool() -> Names:
    old_keywords = {"ds": "ws", "st": "stride", "padding": "pad"}
    pool_2d = adapted(T.signal.pool.pool_2d, **old_keywords)
    pool_3d = adapted(T.signal.pool.pool_3d, **old_keywords)
    return {"max_pool_2d": pool_2d, "pool_2d": pool_2d, "pool_3d": pool_3d}


def _gpu_basic_ops() -> Names:
    return {
        "as_cuda_ndarray_variable": as_tensor,
        "gpu_contiguous": as_tensor,
        "host_from_gpu": as_tensor,
    }


def _gpu_dnn() -> Names:
    return {"dnn_available": adapters.never, "dnn_present": adapters.never}


def modules() -> dict[str, Names]:
    """The contents of each module, by its full name."""
    # Several modules share each of these, so that a name is the same object in all of them.
    compile = _compile()
    gradient = _gradient()
    graph = _graph()
    nnet = _nnet()
    pool = _pool()
    scalar = _scalar()
    scan = _scan()
    settings = {"change_flags": config.change_flags, "config": config}
    tensor = _tensor(gradient)
    return {
        "theano": {
            **compile,
            **graph,
            **scan,
            **settings,
            "Lop": sx.Lop,
            "OrderedUpdates": Updates,
            "Rop": sx.Rop,
            "TensorType": T.TensorType,
            "__version__": "1.0.5",
            "dot": tensor["dot"],
            "dprint": graphs.debugprint,
            "grad": adapters.grad,
            "pp": graphs.pprint,
            "pprint": graphs.pprint,
        },
        "theano.compat": {"OrderedDict": OrderedDict},
        "theano.compat.python2x": {"OrderedDict": OrderedDict},
        "theano.compile": compile,
        "theano.compile.builders": compile,
        "theano.compile.function_module": compile,
        "theano.compile.io": compile,
        "theano.compile.mode": compile,
        "theano.compile.nanguardmode": {"NanGuardMode": functions.NanGuardMode},
        "theano.compile.ops": compile,
        "theano.compile.sharedvalue": compile,
        "theano.configdefaults": settings,
        "theano.configparser": settings,
        "theano.gof": graph,
        "theano.gof.fg": graph,
        "theano.gof.graph": graph,
        "theano.gof.op": graph,
        "theano.gradient": gradient,
        "theano.ifelse": {"ifelse": sx.ifelse},
        "theano.printing": _printing(),
        "theano.sandbox": {},
        "theano.sandbox.blocksparse": _public(T.nnet.blocksparse),
        "theano.sandbox.rng_mrg": {"MRG_RandomStreams": adapters.MRG_RandomStreams},
        "theano.scalar": scalar,
        "theano.scalar.basic": scalar,
        "theano.scan_module": scan,
        "theano.scan_module.scan_utils": scan,
        "theano.scan_module.scan_views": scan,
        "theano.tensor": tensor,
        "theano.tensor.basic": tensor,
        "theano.tensor.elemwise": tensor,
        "theano.tensor.extra_ops": {**_public(T.extra_ops), "cpu_contiguous": as_tensor},
        "theano.tensor.fft": _public(T.fft),
        "theano.tensor.nnet": nnet,
        "theano.tensor.nnet.abstract_conv": _abstract_conv(),
        "theano.tensor.nnet.blocksparse": _public(T.nnet.blocksparse),
        "theano.tensor.nnet.bn": _public(T.nnet.bn),
        "theano.tensor.nnet.conv": {"conv2d": adapters.old_conv2d},
        "theano.tensor.nnet.ctc": _public(T.nnet.ctc),
        "theano.tensor.nnet.nnet": nnet,
        "theano.tensor.nnet.sigm": nnet,
        "theano.tensor.opt": {"Assert": operations.Assert, "assert_op": operations.Assert()},
        "theano.tensor.shared_randomstreams": {"RandomStreams": sx.RandomStreams},
        "theano.tensor.sharedvar": {
            "ScalarSharedVariable": sx.SharedVariable,
            "TensorSharedVariable": sx.SharedVariable,
        },
        "theano.tensor.signal": {},
        "theano.tensor.signal.conv": {"conv2d": adapters.image_conv2d},
        "theano.tensor.signal.downsample": pool,
        "theano.tensor.signal.pool": pool,
        "theano.tensor.slinalg": _public(T.slinalg),
        "theano.tensor.subtensor": tensor,
        "theano.tensor.type": tensor,
        "theano.tensor.var": tensor,
        "theano.tests": {},
        "theano.tests.unittest_tools": {"verify_grad": gradient["verify_grad"]},
        "theano.updates": {"OrderedUpdates": Updates},
        # Programs ask these whether to use Theano's own GPU ops. symfx needs none on a GPU.
        "theano.gpuarray": {"pygpu_activated": False},
        "theano.gpuarray.basic_ops": _gpu_basic_ops(),
        "theano.gpuarray.blas": {"GpuCorrMM": unavailable("gpuarray.blas.GpuCorrMM")},
        "theano.gpuarray.dnn": _gpu_dnn(),
        "theano.sandbox.cuda": {"cuda_available": False, "cuda_enabled": False},
        "theano.sandbox.cuda.basic_ops": _gpu_basic_ops(),
        "theano.sandbox.cuda.blas": {"GpuCorrMM": unavailable("sandbox.cuda.blas.GpuCorrMM")},
        "theano.sandbox.cuda.dnn": _gpu_dnn(),
    }
