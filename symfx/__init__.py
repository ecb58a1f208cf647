"""A Theano-style graph compiler that trains networks in low precision, on the CPU and on CUDA."""

from symfx import _checkout  # noqa: F401

# isort: split
from symfx import codegen, gradient, nn, ops, optim, tensor  # noqa: F401
from symfx.codegen import DeviceError
from symfx.compile.checkpoint import CheckpointError, CheckpointWarning, load, save
from symfx.compile.functions import Function, function
from symfx.compile.signature import UnusedInputError
from symfx.compile.verify import GradientError, verify_grad
from symfx.export import export_codes, export_onnx
from symfx.formats import (
    MX,
    Accumulator,
    Binary,
    Block,
    Chunked,
    DynamicFixed,
    Fixed,
    Float,
    Format,
    Posit,
    Scaled,
    Table,
    TensorCore,
    Ternary,
    float_format,
    number_format,
)
from symfx.gradient import DisconnectedInputError, Lop, Rop, grad
from symfx.graph import Apply, Constant, Op, Variable
from symfx.graph.origin import scope
from symfx.graph.replacements import MissingInputError
from symfx.graph.shared import SharedVariable, shared
from symfx.inspection.check import MismatchError
from symfx.ops import (
    Hadamard,
    NumbaKernel,
    Overflow,
    Quantize,
    RangeUpdate,
    custom_gradient,
    ifelse,
    mark,
    quantize,
    straight_through,
)
from symfx.parallel import RankError
from symfx.precision import (
    Precision,
    PrecisionWarning,
    Product,
    ProductRecord,
    Recipe,
    Site,
    recipe,
)
from symfx.printing import dprint, show, to_dot, to_networkx
from symfx.search import search_widths, sweep
from symfx.tensor.clone import clone
from symfx.tensor.random import RandomStreams
from symfx.tensor.scan import foldl, foldr, reduce, scan, until
from symfx.tensor.scan import map_ as map
from symfx.tensor.user_elemwise import elementwise
from symfx.util import renamed
from symfx.util.settings import config

renamed.install()

__version__ = "0.1.0"
__all__ = [
    "MX", "Accumulator", "Apply", "Binary", "Block", "CheckpointError", "CheckpointWarning",
    "Chunked", "Constant", "DeviceError", "DisconnectedInputError", "DynamicFixed", "Fixed",
    "Float", "Format", "Function", "GradientError", "Hadamard", "Lop", "MismatchError",
    "MissingInputError", "NumbaKernel", "Op", "Overflow", "Posit", "Precision", "PrecisionWarning",
    "Product", "ProductRecord", "Quantize", "RandomStreams", "RangeUpdate", "RankError", "Recipe",
    "Rop", "Scaled", "SharedVariable", "Site", "Table", "TensorCore", "Ternary", "UnusedInputError",
    "Variable", "clone", "config", "custom_gradient", "dprint", "elementwise", "export_codes",
    "export_onnx", "float_format", "foldl", "foldr", "function", "grad", "gradient", "ifelse",
    "load", "map", "mark", "nn", "number_format", "optim", "quantize", "recipe", "reduce", "save",
    "scan", "scope", "search_widths", "shared", "show", "straight_through", "sweep", "tensor",
    "to_dot", "to_networkx", "until", "verify_grad",
]  # fmt: skip
