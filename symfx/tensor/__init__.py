"""The tensor language, with Theano's names and argument order."""

from symfx.gradient import grad
from symfx.graph import TensorType, Variable, as_variable
from symfx.ops import (
    abs_,
    all,
    alloc,
    and_,
    any,
    arange,
    argmax,
    argmin,
    cast,
    ceil,
    clip,
    concatenate,
    cos,
    dot,
    eq,
    exp,
    expm1,
    flatten,
    floor,
    ge,
    gt,
    inc_subtensor,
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
    max,
    maximum,
    mean,
    min,
    minimum,
    mod,
    neg,
    neq,
    ones,
    ones_like,
    or_,
    outer,
    pow,
    prod,
    reshape,
    round,
    set_subtensor,
    sgn,
    shape,
    shape_padaxis,
    shape_padleft,
    shape_padright,
    sin,
    sqr,
    sqrt,
    squeeze,
    stack,
    std,
    sub,
    sum,
    swapaxes,
    switch,
    tan,
    tanh,
    transpose,
    true_div,
    trunc,
    var,
    xor,
    zeros,
    zeros_like,
)
from symfx.ops import add_all as add
from symfx.ops import mul_all as mul
from symfx.tensor import inputs as _inputs
from symfx.tensor import nnet, signal
from symfx.tensor.inputs import (
    col,
    constant,
    matrix,
    row,
    scalar,
    tensor3,
    tensor4,
    tensor5,
    vector,
)

abs, square, where, power = abs_, sqr, switch, pow
as_tensor_variable, TensorVariable = as_variable, Variable

__all__ = [
    "TensorType", "TensorVariable", "abs", "abs_", "add", "all", "alloc", "and_", "any", "arange",
    "argmax", "argmin", "as_tensor_variable", "cast", "ceil", "clip", "col", "concatenate",
    "constant", "cos", "dot", "eq", "exp", "expm1", "flatten", "floor", "ge", "grad", "gt",
    "inc_subtensor", "int_div", "inv", "invert", "isinf", "isnan", "le", "log", "log10", "log1p",
    "log2", "lt", "matrix", "max", "maximum", "mean", "min", "minimum", "mod", "mul", "neg", "neq",
    "nnet", "ones", "ones_like", "or_", "outer", "pow", "power", "prod", "reshape", "round", "row",
    "scalar", "set_subtensor", "sgn", "shape", "shape_padaxis", "shape_padleft", "shape_padright",
    "signal", "sin", "sqr", "sqrt", "square", "squeeze", "stack", "std", "sub", "sum", "swapaxes", "switch",
    "tan", "tanh", "tensor3", "tensor4", "tensor5", "transpose", "true_div", "trunc", "var",
    "vector", "where", "xor", "zeros", "zeros_like",
]  # fmt: skip
__all__ += list(_inputs.TYPED)


def __getattr__(name: str) -> TensorType:
    """The types with a dtype's letter in front, such as `ivector` and `dmatrix`."""
    if name not in _inputs.TYPED:
        raise AttributeError(f"symfx.tensor has no attribute {name!r}")
    return _inputs.TYPED[name]
