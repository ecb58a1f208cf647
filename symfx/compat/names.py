"""Theano's modules, old ones included, and what stands for each name in them.

`modules`, at the end, is the table of modules. Each function before it gives the names in one.
"""

from __future__ import annotations

import functools
from collections import OrderedDict

import symfx as sx
import symfx.tensor as T
from symfx.compat import (
    adapters,
    functions,
    graphs,
    layer_names,
    layers,
    op_makers,
    operations,
    overrides,
    scalars,
    signatures,
)
from symfx.compat.adapters import adapted, unavailable
from symfx.compat.flags import config
from symfx.compat.layer_names import Names, public
from symfx.compat.op_makers import class_of
from symfx.compat.promotion import as_tensor, on_floats, promoting, promoting_factors
from symfx.tensor.inputs import PREFIXES, SHAPES
from symfx.tensor.scan import Updates
from symfx.util import dtypes

PROMOTING_ELEMWISE = (
    "add", "and_", "arctan2", "clip", "int_div", "maximum", "minimum", "mod", "mul", "or_", "pow",
    "power", "sub", "true_div", "xor", "eq", "ge", "gt", "le", "lt", "neq",
)  # fmt: skip
"""The functions whose positional arguments are all promoted by Theano's dtype rules."""

PROMOTING_PRODUCTS = ("batched_dot", "batched_tensordot", "outer", "tensordot")
"""The functions whose first two arguments are."""

PROMOTING_FIRST = (
    "cast",
    "max",
    "min",
    "reshape",
    "shape_padleft",
    "shape_padright",
    "sqr",
    "tile",
)
"""The functions of which only the first argument follows Theano's dtype rules."""

SCALAR_FUNCTIONS = (
    "abs_", "cast", "ceil", "clip", "cos", "eq", "exp", "floor", "ge", "gt", "le", "log", "lt", "maximum",
    "minimum", "neq", "sgn", "sin", "sqr", "sqrt", "switch", "tanh",
)  # fmt: skip
"""The functions that `theano.scalar` shares with `theano.tensor`."""

TENSOR_ALIASES = {
    "as_tensor": "as_tensor_variable",
    "bitwise_and": "and_",
    "bitwise_not": "invert",
    "bitwise_or": "or_",
    "bitwise_xor": "xor",
    "div_proxy": "true_div",
    "floor_div": "int_div",
    "second": "fill",
    "where": "switch",
}
"""The second names that functions have in `theano.tensor`."""


def _graph() -> Names:
    return {
        "Apply": sx.Apply,
        "Constant": sx.Constant,
        "MissingInputError": sx.MissingInputError,
        "Op": sx.Op,
        "Type": adapters.TheanoTensorType,
        "Variable": sx.Variable,
        "ancestors": graphs.ancestors,
        "inputs": graphs.graph_inputs,
        "io_toposort": graphs.io_toposort,
        "list_of_nodes": graphs.io_toposort,
        "ops": graphs.io_toposort,
        "orphans": graphs.orphans,
        "variables": graphs.variables,
        "is_same_graph": graphs.is_same_graph,
    }


def _gradient() -> Names:
    return {
        **public(sx.gradient),
        "DisconnectedType": overrides.DisconnectedType,
        "Rop": adapted(sx.Rop, "return_disconnected"),
        "ConsiderConstant": overrides.ZeroGrad,
        "DisconnectedGrad": class_of(sx.gradient.disconnected_grad),
        "GradClip": overrides.GradClip,
        "GradScale": overrides.GradScale,
        "disconnected_grad_": sx.gradient.disconnected_grad,
        "zero_grad_": sx.gradient.zero_grad,
        "GradientError": sx.GradientError,
        "NullType": overrides.NullType,
        "UndefinedGrad": overrides.UndefinedGrad,
        "ViewOp": overrides.ViewOp,
        "ZeroGrad": overrides.ZeroGrad,
        "undefined_grad": overrides.UndefinedGrad(),
        "consider_constant": sx.gradient.zero_grad,
        "disconnected_type": overrides.DisconnectedType(),
        "grad": adapters.grad,
        "grad_not_implemented": sx.gradient.grad_undefined,
        "verify_grad": adapted(
            sx.verify_grad, "mode", "out_type", "cast_to_output_type", "no_debug_ref"
        ),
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
    names = {
        **public(T),
        **_plurals(),
        # Classes
        "Apply": sx.Apply,
        "Constant": sx.Constant,
        "Elemwise": scalars.TheanoElemwise,
        "NotScalarConstantError": graphs.NotScalarConstantError,
        "Op": sx.Op,
        "TensorType": adapters.TheanoTensorType,
        "TensorConstant": sx.Constant,
        "TensorSharedVariable": sx.SharedVariable,
        "TensorVariable": adapters.TensorVariable,
        "Variable": sx.Variable,
        # Functions with Theano's dtype rules
        **{name: on_floats(getattr(T, name)) for name in ("ceil", "floor", "trunc")},
        **{name: promoting(getattr(T, name), count=1) for name in PROMOTING_FIRST},
        **{name: promoting(getattr(T, name)) for name in PROMOTING_ELEMWISE},
        **{name: promoting(getattr(T, name), count=2) for name in PROMOTING_PRODUCTS},
        "as_tensor_variable": as_tensor,
        "dot": promoting_factors(T.dot),
        "concatenate": adapters.concatenate,
        "constant": adapters.constant,
        "stack": adapters.stack,
        "switch": promoting(T.switch, first=1),
        # Functions with Theano's arguments
        "flatten": adapted(T.flatten, outdim="ndim"),
        "Rop": gradient["Rop"],
        "grad": gradient["grad"],
        "bincount": adapted(T.bincount, "assert_nonneg"),
        "std": signatures.std,
        "var": signatures.var,
        **{
            name: getattr(signatures, name)
            for name in ("arange", "ceil_intdiv", "fill", "inv", "largest", "smallest")
        },
        "DimShuffle": class_of(op_makers.dimshuffle, "input_broadcastable", "new_order", "inplace"),
        "Join": class_of(adapters.join),
        "Reshape": class_of(T.reshape, "ndim"),
        "Sum": class_of(T.sum, "axis", "dtype"),
        "scalar_from_tensor": as_tensor,
        "tensor_from_scalar": as_tensor,
        "alloc": signatures.alloc,
        "inc_subtensor": signatures.inc_subtensor,
        "ones_like": signatures.ones_like,
        "swapaxes": adapted(T.swapaxes, y="x"),
        "zeros_like": signatures.zeros_like,
        "iround": adapters.iround,
        "mean": signatures.mean,
        "prod": adapted(T.prod, *reduction_options),
        "round": adapters.round_,
        "set_subtensor": signatures.set_subtensor,
        "sum": adapted(T.sum, *reduction_options),
        # Functions that symfx.tensor lacks
        "consider_constant": gradient["consider_constant"],
        "get_scalar_constant_value": graphs.get_scalar_constant_value,
        "round_half_away_from_zero": functools.partial(adapters.round_, mode="half_away_from_zero"),
        "round_half_to_even": functools.partial(adapters.round_, mode="half_to_even"),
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
    for name in ("TensorLike", "linalg", "special"):  # `import *` would bring them in.
        names.pop(name, None)
    return names | {alias: names[name] for alias, name in TENSOR_ALIASES.items()}


def _compile() -> Names:
    return {
        "Function": functions.TheanoFunction,
        "In": functions.In,
        "Mode": functions.Mode,
        "OpFromGraph": overrides.OpFromGraph,
        "ViewOp": overrides.ViewOp,
        "view_op": overrides.ViewOp(),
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


def _scalar(tensor: Names) -> Names:
    """A scalar op's `grad` gets tensors here, so the functions of tensors serve it."""
    return {
        **{name: tensor[name] for name in SCALAR_FUNCTIONS},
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


def _gpu_basic_ops() -> Names:
    return {
        "as_cuda_ndarray_variable": as_tensor,
        "gpu_contiguous": as_tensor,
        "host_from_gpu": as_tensor,
    }


def _gpu_dnn() -> Names:
    return {
        "dnn_available": adapters.never,
        "dnn_conv": layers.dnn_conv,
        "dnn_pool": layers.dnn_pool,
        "dnn_present": adapters.never,
    }


def modules() -> dict[str, Names]:
    """The contents of each module, by its full name."""
    # Several modules share each of these, so that a name is the same object in all of them.
    compile = _compile()
    gradient = _gradient()
    graph = _graph()
    neighbours = {"images2neibs": layers.images2neibs, "neibs2images": layers.neibs2images}
    nnet = layer_names.nnet()
    pool = layer_names.pool()
    tensor = _tensor(gradient)
    scalar = _scalar(tensor)
    scan = _scan()
    settings = {"change_flags": config.change_flags, "config": config}
    return {
        "theano": {
            **compile,
            **graph,
            **scan,
            **settings,
            "Lop": sx.Lop,
            "OrderedUpdates": Updates,
            "Rop": gradient["Rop"],
            "TensorType": adapters.TheanoTensorType,
            "_asarray": signatures.asarray,
            "get_scalar_constant_value": graphs.get_scalar_constant_value,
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
        "theano.gof.null_type": {"NullType": overrides.NullType},
        "theano.gof.op": graph,
        "theano.gradient": gradient,
        "theano.ifelse": {"ifelse": sx.ifelse},
        "theano.printing": _printing(),
        "theano.sandbox": {},
        "theano.sandbox.blocksparse": public(T.nnet.blocksparse),
        "theano.sandbox.linalg": layer_names.nlinalg(),
        "theano.sandbox.neighbours": neighbours,
        "theano.sandbox.softsign": {"softsign": T.nnet.softsign},
        "theano.sandbox.rng_mrg": {"MRG_RandomStreams": adapters.MRG_RandomStreams},
        "theano.scalar": scalar,
        "theano.scalar.basic": scalar,
        "theano.scan_module": scan,
        "theano.scan_module.scan_utils": scan,
        "theano.scan_module.scan_views": scan,
        "theano.tensor": tensor,
        "theano.tensor.basic": tensor,
        "theano.tensor.elemwise": tensor,
        "theano.tensor.extra_ops": {
            **public(T.extra_ops),
            "bincount": tensor["bincount"],
            "cpu_contiguous": as_tensor,
            "ravel_multi_index": T.ravel_multi_index,
            "unravel_index": T.unravel_index,
        },
        "theano.tensor.nlinalg": layer_names.nlinalg(),
        "theano.tensor.fft": {name: adapted(x, inp="x") for name, x in public(T.fft).items()},
        "theano.tensor.nnet": nnet,
        "theano.tensor.nnet.abstract_conv": layer_names.abstract_conv(),
        "theano.tensor.nnet.blocksparse": public(T.nnet.blocksparse),
        "theano.tensor.nnet.bn": {
            **public(T.nnet.bn),
            "batch_normalization": layers.batch_normalization,
        },
        "theano.tensor.nnet.conv": {"conv2d": adapters.old_conv2d},
        "theano.tensor.nnet.ctc": public(T.nnet.ctc),
        "theano.tensor.nnet.neighbours": neighbours,
        "theano.tensor.nnet.nnet": nnet,
        "theano.tensor.nnet.sigm": nnet,
        "theano.tensor.opt": {"Assert": operations.Assert, "assert_op": operations.Assert()},
        "theano.tensor.shared_randomstreams": {"RandomStreams": adapters.TheanoStreams},
        "theano.tensor.sharedvar": {
            "ScalarSharedVariable": sx.SharedVariable,
            "TensorSharedVariable": sx.SharedVariable,
        },
        "theano.tensor.signal": {},
        "theano.tensor.signal.conv": {"conv2d": adapters.image_conv2d},
        "theano.tensor.signal.downsample": pool,
        "theano.tensor.signal.pool": pool,
        "theano.tensor.slinalg": layer_names.slinalg(),
        "theano.tensor.subtensor": tensor,
        "theano.tensor.type": tensor,
        "theano.tensor.var": tensor,
        "theano.tensor.xlogx": {"xlogx": signatures.xlogx, "xlogy0": promoting(T.special.xlogy)},
        "theano.tests": {},
        "theano.tests.unittest_tools": {"verify_grad": gradient["verify_grad"]},
        "theano.updates": {"OrderedUpdates": Updates},
        # Programs ask these whether to use Theano's own GPU ops. symfx needs none on a GPU.
        "theano.gpuarray": {"pygpu_activated": False},
        "theano.gpuarray.basic_ops": _gpu_basic_ops(),
        "theano.gpuarray.blas": {"GpuCorrMM": unavailable("gpuarray.blas.GpuCorrMM")},
        "theano.gpuarray.dnn": _gpu_dnn(),
        "theano.sandbox.cuda": {
            "cuda_available": False,
            "cuda_enabled": False,
            "use": signatures.use_device,
        },
        "theano.sandbox.cuda.basic_ops": _gpu_basic_ops(),
        "theano.sandbox.cuda.blas": {"GpuCorrMM": unavailable("sandbox.cuda.blas.GpuCorrMM")},
        "theano.sandbox.cuda.dnn": _gpu_dnn(),
    }
