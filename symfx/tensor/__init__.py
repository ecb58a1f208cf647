"""The tensor language, with Theano's names and argument order.

Wherever a function takes a tensor, it takes a `TensorLike`: a variable, an array, a number, or a
nested list of them.

`matrix("x")` and its kin make inputs of dtype floatX. With a letter in front, as in `ivector("y")`,
the name is a `TensorType` of another dtype, and calling it makes an input too. The letters are
b (int8), w (int16), i (int32), l (int64), f (float32) and d (float64).
"""

from symfx.gradient import Lop, Rop, grad, hessian, jacobian
from symfx.graph import TensorLike, TensorType, Variable, as_variable
from symfx.ops import (
    abs_,
    addbroadcast,
    all,
    alloc,
    and_,
    any,
    arange,
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    argmax,
    argmin,
    argsort,
    broadcast_to,
    cast,
    ceil,
    clip,
    concatenate,
    cos,
    cosh,
    cumprod,
    cumsum,
    dot,
    eq,
    erf,
    erfc,
    erfcinv,
    erfcx,
    erfinv,
    exp,
    exp2,
    expm1,
    flatnonzero,
    flatten,
    floor,
    gamma,
    gammaln,
    ge,
    gt,
    inc_subtensor,
    int_div,
    inv,
    invert,
    isinf,
    isnan,
    j0,
    j1,
    le,
    log,
    log1p,
    log2,
    log10,
    lt,
    matmul,
    max,
    maximum,
    mean,
    min,
    minimum,
    mod,
    neg,
    neq,
    nonzero,
    ones,
    ones_like,
    or_,
    outer,
    patternbroadcast,
    pow,
    prod,
    psi,
    reshape,
    round,
    searchsorted,
    set_subtensor,
    sgn,
    shape,
    shape_padaxis,
    shape_padleft,
    shape_padright,
    sigmoid,
    sin,
    sinh,
    softplus,
    sort,
    specify_shape,
    sqr,
    sqrt,
    squeeze,
    stack,
    std,
    sub,
    sum,
    swapaxes,
    switch,
    take_along_axis,
    tan,
    tanh,
    transpose,
    tri_gamma,
    true_div,
    trunc,
    unbroadcast,
    var,
    xor,
    zeros,
    zeros_like,
)
from symfx.ops import add_all as add
from symfx.ops import mul_all as mul
from symfx.tensor import (
    arranging,
    contractions,
    conveniences,
    extra_ops,
    fft,
    formulas,
    linalg,
    nnet,
    signal,
    slinalg,
    special,
)
from symfx.tensor import inputs as _inputs
from symfx.tensor.arranging import *  # noqa: F403
from symfx.tensor.contractions import *  # noqa: F403
from symfx.tensor.conveniences import *  # noqa: F403
from symfx.tensor.extra_ops import bincount, diff, fill_diagonal, unique
from symfx.tensor.formulas import *  # noqa: F403
from symfx.tensor.inputs import (
    col,
    constant,
    matrix,
    row,
    scalar,
    tensor,
    tensor3,
    tensor4,
    tensor5,
    tensor6,
    tensor7,
    vector,
)

abs = abs_
square = sqr
where = switch
power = pow
sign = sgn
reciprocal = inv
as_tensor_variable = as_tensor = as_variable
TensorVariable = Variable

__all__ = [
    "Lop", "Rop", "TensorLike", "TensorType", "TensorVariable", "abs", "abs_", "add",
    "addbroadcast", "all", "alloc", "and_", "any", "arange", "arccos", "arccosh", "arcsin",
    "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort", "as_tensor_variable",
    "broadcast_to", "cast", "ceil", "clip", "col", "concatenate", "constant", "cos", "cosh",
    "cumprod", "cumsum", "dot", "eq", "erf", "erfc", "erfcinv", "erfcx", "erfinv", "exp", "exp2",
    "expm1", "extra_ops", "fft", "flatnonzero", "flatten", "floor", "gamma", "gammaln", "ge",
    "grad", "gt", "hessian", "inc_subtensor", "int_div", "inv", "invert", "isinf", "isnan", "j0",
    "j1", "jacobian", "le", "log", "log10", "log1p", "log2", "lt", "matmul", "matrix", "max",
    "maximum", "mean", "min", "minimum", "mod", "mul", "neg", "neq", "nnet", "nonzero", "ones",
    "ones_like", "or_", "outer", "patternbroadcast", "pow", "power", "prod", "psi", "reshape",
    "round", "row", "scalar", "searchsorted", "set_subtensor", "sgn", "shape", "shape_padaxis",
    "shape_padleft", "shape_padright", "signal", "sin", "sinh", "slinalg", "sort", "specify_shape",
    "sqr", "sqrt", "square", "squeeze", "stack", "std", "sub", "sum", "swapaxes", "switch",
    "take_along_axis", "tan", "tanh", "tensor3", "tensor4", "tensor5", "tensor6", "tensor7",
    "transpose", "tri_gamma", "true_div", "trunc", "unbroadcast", "var", "vector", "where", "xor",
    "zeros", "zeros_like",
]  # fmt: skip
__all__ += [
    "as_tensor", "bincount", "diff", "fill_diagonal", "linalg", "reciprocal", "sigmoid", "sign",
    "softplus", "special", "tensor", "unique",
]  # fmt: skip
__all__ += arranging.__all__
__all__ += conveniences.__all__
__all__ += contractions.__all__
__all__ += formulas.__all__
__all__ += list(_inputs.TYPED)


def __getattr__(name: str) -> TensorType:
    """Find a type with a dtype's letter in front, such as `ivector` or `dmatrix`."""
    if name not in _inputs.TYPED:
        raise AttributeError(f"symfx.tensor has no attribute {name!r}")
    return _inputs.TYPED[name]
