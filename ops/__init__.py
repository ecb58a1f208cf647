"""The built-in ops, one file for each family. Programs use them through `symfx.tensor`."""

from .accumulation import Accumulated, OrderedDot
from .base import Pointwise, Primitive, normal_axes
from .codes import CodeDot, Decode, Encode, JoinLimbs
from .convolution import (
    Conv,
    ConvInputGrad,
    conv2d,
    conv2d_grad_wrt_inputs,
    conv2d_grad_wrt_weights,
)
from .creation import Iota, alloc, arange, ones, ones_like, zeros, zeros_like
from .elemwise import (
    Cast,
    Elemwise,
    abs_,
    add,
    add_all,
    and_,
    cast,
    ceil,
    clip,
    cos,
    eq,
    exp,
    expm1,
    floor,
    gate,
    ge,
    gt,
    int_div,
    inv,
    invert,
    isinf,
    isnan,
    le,
    log,
    log1p,
    log2,
    log10,
    lt,
    maximum,
    minimum,
    mod,
    mul,
    mul_all,
    neg,
    neq,
    operands_of,
    or_,
    pow,
    rectify,
    round,
    sgn,
    sigmoid,
    sin,
    softplus,
    sqr,
    sqrt,
    sub,
    switch,
    tan,
    tanh,
    true_div,
    trunc,
    xor,
)
from .indexing import IncSubtensor, Scatter, Subtensor, inc_subtensor, set_subtensor
from .joins import Join, concatenate, stack
from .keys import SliceBounds, subtensor
from .markers import Gradient, Identity, Mark, Request, StraightThrough, mark, straight_through
from .nnet import (
    LogSoftmax,
    Softmax,
    binary_crossentropy,
    categorical_crossentropy,
    logsoftmax,
    maxout,
    relu,
    softmax,
)
from .pooling import Pool, pool_2d
from .products import Contraction, Dot, Terms, dot, matmul, outer
from .random import Dither, RandomBits
from .reductions import (
    ArgExtreme,
    Reduce,
    all,
    any,
    argmax,
    argmin,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)
from .rounding import Edge, Overflow, Quantize, RangeUpdate, Record, quantize
from .scaling import BlockScales, Peak, PowerScale, Recall, scale_of
from .shapes import Pack, RunTime, ShapeOf, as_shape, lengths, product_of, run_time, shape, size
from .views import (
    Broadcast,
    Contiguous,
    DimShuffle,
    Reshape,
    SumTo,
    broadcast_to,
    dimshuffle,
    flatten,
    reshape,
    restore_axes,
    shape_padaxis,
    shape_padleft,
    shape_padright,
    squeeze,
    swapaxes,
    transpose,
)
from .windows import Flip, Pad, Patches, Slide

__all__ = [
    "Accumulated", "ArgExtreme", "BlockScales", "Broadcast", "Cast", "CodeDot", "Contiguous",
    "Contraction", "Conv", "ConvInputGrad", "Decode", "DimShuffle", "Dither", "Dot", "Edge",
    "Elemwise", "Encode", "Flip", "Gradient", "Identity", "IncSubtensor", "Iota", "Join",
    "JoinLimbs", "LogSoftmax", "Mark", "OrderedDot", "Overflow", "Pack", "Pad", "Patches", "Peak",
    "Pointwise", "Pool", "PowerScale", "Primitive", "Quantize", "RandomBits", "RangeUpdate",
    "Recall", "Record", "Reduce", "Request", "Reshape", "RunTime", "Scatter", "ShapeOf",
    "SliceBounds", "Slide", "Softmax", "StraightThrough", "Subtensor", "SumTo", "Terms", "abs_",
    "add", "add_all", "all", "alloc", "and_", "any", "arange", "argmax", "argmin", "as_shape",
    "binary_crossentropy", "broadcast_to", "cast", "categorical_crossentropy", "ceil", "clip",
    "concatenate", "conv2d", "conv2d_grad_wrt_inputs", "conv2d_grad_wrt_weights", "cos",
    "dimshuffle", "dot", "eq", "exp", "expm1", "flatten", "floor", "gate", "ge", "gt",
    "inc_subtensor", "int_div", "inv", "invert", "isinf", "isnan", "le", "lengths", "log", "log10",
    "log1p", "log2", "logsoftmax", "lt", "mark", "matmul", "max", "maximum", "maxout", "mean",
    "min", "minimum", "mod", "mul", "mul_all", "neg", "neq", "normal_axes", "ones", "ones_like",
    "operands_of", "or_", "outer", "pool_2d", "pow", "prod", "product_of", "quantize", "rectify",
    "relu", "reshape", "restore_axes", "round", "run_time", "scale_of", "set_subtensor", "sgn",
    "shape", "shape_padaxis", "shape_padleft", "shape_padright", "sigmoid", "sin", "size",
    "softmax", "softplus", "sqr", "sqrt", "squeeze", "stack", "std", "straight_through", "sub",
    "subtensor", "sum", "swapaxes", "switch", "tan", "tanh", "transpose", "true_div", "trunc",
    "var", "xor", "zeros", "zeros_like",
]  # fmt: skip
