"""Theano's modules, old ones included, and what stands for each name in them."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import symfx as sx
import symfx.tensor as T
from symfx.compat import adapters, functions, graphs, operations, scalars
from symfx.compat.adapters import adapted, unavailable
from symfx.compat.flags import config
from symfx.compat.promotion import as_tensor, promoting
from symfx.tensor.inputs import SHAPES, TYPED
from symfx.tensor.scan import Updates
from symfx.util import dtypes

Names = dict[str, Any]
PLURALS = dict(scalar="scalars", vector="vectors", matrix="matrices", row="rows", col="cols")
BINARY = "add sub mul true_div int_div mod pow power maximum minimum clip arctan2 and_ or_ xor"


def _public(module: Any) -> Names:
    """Without submodules, which have entries of their own."""
    found = {name: getattr(module, name) for name in module.__all__}
    return {name: x for name, x in found.items() if not isinstance(x, type(sx))}


def _some(module: Any, names: str) -> Names:
    return {name: getattr(module, name) for name in names.split()}


def _graph() -> Names:
    classes = _some(sx, "Apply Constant Op Variable MissingInputError")
    return classes | dict(
        Type=T.TensorType, inputs=graphs.graph_inputs, is_same_graph=graphs.is_same_graph
    )


def _gradient() -> Names:
    return _public(sx.gradient) | dict(
        grad=adapters.grad,
        verify_grad=adapted(sx.verify_grad, "mode", "out_type", "cast_to_output_type"),
        GradientError=sx.GradientError,
        consider_constant=sx.gradient.zero_grad,
        grad_not_implemented=sx.gradient.grad_undefined,
        DisconnectedType=adapters.DisconnectedType,
        disconnected_type=adapters.DisconnectedType(),
    )


def _tensor(gradient: Names) -> Names:
    names = (
        _public(T)
        | _some(sx, "Apply Constant Op Variable")
        | _some(adapters, "concatenate constant stack tensor")
    )
    names |= _some(T.extra_ops, "repeat") | {
        k: gradient[k] for k in ("grad", "verify_grad", "consider_constant")
    }
    names |= {name: promoting(names[name]) for name in BINARY.split()}
    products = "dot outer tensordot batched_dot batched_tensordot"
    names |= {name: promoting(names[name], count=2) for name in products.split()}
    names |= {
        name: adapted(names[name], "acc_dtype", "op", "no_zeros_in_input")
        for name in ("sum", "prod", "mean")
    }
    names |= {
        name: adapted(names[name], "inplace", "tolerate_inplace_aliasing")
        for name in ("set_subtensor", "inc_subtensor")
    }
    for kind in [*SHAPES, *TYPED]:
        stem = kind if kind in SHAPES else kind[1:]
        names[kind.removesuffix(stem) + PLURALS.get(stem, f"{stem}s")] = adapters.several(
            names[kind]
        )
    aliases = dict(
        floor_div="int_div",
        div_proxy="true_div",
        largest="maximum",
        smallest="minimum",
        second="fill",
    )
    aliases |= dict(bitwise_and="and_", bitwise_or="or_", bitwise_xor="xor", bitwise_not="invert")
    names |= {alias: names[name] for alias, name in aliases.items()}
    return names | dict(
        dict.fromkeys(["switch", "where"], promoting(T.switch, first=1)),
        **dict.fromkeys(["as_tensor", "as_tensor_variable"], as_tensor),
        TensorVariable=adapters.TensorVariable,
        TensorConstant=sx.Constant,
        TensorSharedVariable=sx.SharedVariable,
        Elemwise=scalars.Elemwise,
        config=config,
        flatten=adapted(T.flatten, outdim="ndim"),
        round=adapters.round_,
        iround=lambda a, mode=None: adapters.round_(a, mode).astype("int64"),
        join=lambda axis, *tensors: adapters.concatenate(tensors, axis),
        tensor_copy=lambda x: x.copy(),
        get_vector_length=lambda x: len(list(as_tensor(x))),
        float_dtypes=list(dtypes.FLOATS),
        int_dtypes=list(dtypes.SIGNED),
        uint_dtypes=list(dtypes.UNSIGNED),
        integer_dtypes=[*dtypes.SIGNED, *dtypes.UNSIGNED],
        discrete_dtypes=["bool", *dtypes.SIGNED, *dtypes.UNSIGNED],
        continuous_dtypes=list(dtypes.FLOATS),
    )


def _convolutions() -> Names:
    parts = {"": "", "_gradInputs": "inputs", "_gradWeights": "weights"}
    return _public(T.nnet.abstract_conv) | {
        f"AbstractConv{rank}d{suffix}": adapters.convolution_class(rank, part)
        for rank in (2, 3)
        for suffix, part in parts.items()
    }


def _gpu(name: str, flags: str) -> dict[str, Names]:
    """Programs ask these whether to use Theano's own GPU ops. symfx needs none on a GPU."""
    basic = dict.fromkeys(
        ["gpu_contiguous", "as_cuda_ndarray_variable", "host_from_gpu"], as_tensor
    )
    return {
        name: dict.fromkeys(flags.split(), False),
        f"{name}.basic_ops": basic,
        f"{name}.blas": {"GpuCorrMM": unavailable(f"{name}.blas.GpuCorrMM")},
        f"{name}.dnn": dict.fromkeys(["dnn_available", "dnn_present"], lambda *args: False),
    }


def modules() -> dict[str, Names]:
    """The contents of each module, by its full name."""
    graph, gradient = _graph(), _gradient()
    tensor = _tensor(gradient)
    compile = _some(functions, "function In Out Param Mode Function") | _some(adapters, "shared")
    compile |= _some(operations, "as_op OpFromGraph")
    compile |= _some(sx, "SharedVariable UnusedInputError")
    compile |= dict.fromkeys(["get_default_mode", "get_mode"], functions.Mode)
    loops = _some(sx, "scan map reduce foldl foldr until") | dict(
        clone=adapted(sx.clone, copy_inputs="share_inputs"),
        equal_computations=graphs.equal_computations,
    )
    old_names = dict(ds="ws", st="stride", padding="pad")
    pool = {name: adapted(x, **old_names) for name, x in _public(T.signal.pool).items()}
    pool["max_pool_2d"] = pool["pool_2d"]
    nnet = _public(T.nnet) | dict(
        conv2d_transpose=adapted(
            T.nnet.abstract_conv.conv2d_grad_wrt_inputs,
            input="output_grad",
            output_shape="input_shape",
        )
    )
    scalar: Names = dict.fromkeys(["ScalarOp", "UnaryScalarOp", "BinaryScalarOp"], scalars.ScalarOp)
    scalar |= dict.fromkeys(
        ["same_out", "same_out_nocomplex", "upcast_out", "upcast"], scalars.same_out
    )
    scalar |= dict.fromkeys(
        ["upgrade_to_float", "upgrade_to_float_no_complex"], scalars.upgrade_to_float
    )
    printing = _some(graphs, "debugprint pprint") | dict(
        Print=operations.Print, pp=graphs.pprint, pydotprint=unavailable("printing.pydotprint")
    )
    top = graph | compile | loops | _some(sx, "Lop Rop") | dict(
        __version__="1.0.5",
        config=config,
        change_flags=config.change_flags,
        grad=adapters.grad,
        dot=tensor["dot"],
        pp=graphs.pprint,
        pprint=graphs.pprint,
        dprint=graphs.debugprint,
        OrderedUpdates=Updates,
        TensorType=T.TensorType,
    )  # fmt: skip
    contents: dict[str, Names] = {
        "compile compile.function_module compile.sharedvalue compile.mode compile.io": compile,
        "compile.ops compile.builders": compile,
        "compile.nanguardmode": _some(functions, "NanGuardMode"),
        "compat compat.python2x": dict(OrderedDict=OrderedDict),
        "configparser configdefaults": dict(config=config, change_flags=config.change_flags),
        "gof gof.graph gof.op gof.fg": graph,
        "gradient": gradient,
        "ifelse": _some(sx, "ifelse"),
        "printing": printing,
        "sandbox tests tensor.signal": {},
        "sandbox.rng_mrg": _some(adapters, "MRG_RandomStreams"),
        "scalar scalar.basic": scalar,
        "scan_module scan_module.scan_utils scan_module.scan_views": loops,
        "tensor tensor.basic tensor.subtensor tensor.type tensor.var tensor.elemwise": tensor,
        "tensor.sharedvar": dict(
            TensorSharedVariable=sx.SharedVariable, ScalarSharedVariable=sx.SharedVariable
        ),
        "tensor.extra_ops": _public(T.extra_ops) | dict(cpu_contiguous=as_tensor),
        "tensor.nnet tensor.nnet.nnet tensor.nnet.sigm": nnet,
        "tensor.nnet.abstract_conv": _convolutions(),
        "tensor.fft": _public(T.fft),
        "tensor.nnet.blocksparse sandbox.blocksparse": _public(T.nnet.blocksparse),
        "tensor.nnet.bn": _public(T.nnet.bn),
        "tensor.nnet.ctc": _public(T.nnet.ctc),
        "tensor.slinalg": _public(T.slinalg),
        "tensor.nnet.conv": dict(conv2d=adapters.old_conv2d),
        "tensor.opt": dict(Assert=operations.Assert, assert_op=operations.Assert()),
        "tensor.shared_randomstreams": _some(sx, "RandomStreams"),
        "tensor.signal.conv": dict(conv2d=adapters.image_conv2d),
        "tensor.signal.pool tensor.signal.downsample": pool,
        "tests.unittest_tools": dict(verify_grad=gradient["verify_grad"]),
        "updates": dict(OrderedUpdates=Updates),
        **_gpu("sandbox.cuda", "cuda_available cuda_enabled"),
        **_gpu("gpuarray", "pygpu_activated"),
    }
    return {"theano": top} | {
        f"theano.{path}": names for paths, names in contents.items() for path in paths.split()
    }
