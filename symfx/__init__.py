"""A Theano-style graph compiler that trains networks in low precision, on the CPU and on CUDA."""

from symfx import _checkout  # noqa: F401

# isort: split
from symfx import codegen, nn, ops, optim, tensor  # noqa: F401
from symfx.checkpoint import CheckpointError, load, save
from symfx.codegen import DeviceError
from symfx.compile import Function, function
from symfx.export import export_codes, export_onnx
from symfx.formats import (
    MX,
    Accumulator,
    Binary,
    DynamicFixed,
    Fixed,
    Float,
    Format,
    Scaled,
    Ternary,
    float_format,
    number_format,
)
from symfx.gradient import DisconnectedInputError, grad
from symfx.graph import Apply, Constant, Op, Variable
from symfx.ops import Overflow, Quantize, RangeUpdate, mark, quantize, straight_through
from symfx.precision import Precision, Site
from symfx.printing import dprint, show, to_dot, to_networkx
from symfx.search import search_widths
from symfx.settings import config
from symfx.signature import MissingInputError, UnusedInputError
from symfx.state import SharedVariable, shared
from symfx.streams import RandomStreams
from symfx.verify import GradientError, verify_grad

__version__ = "0.1.0"
__all__ = [
    "Accumulator", "Apply", "Binary", "CheckpointError", "Constant", "DeviceError",
    "DisconnectedInputError", "DynamicFixed", "Fixed", "Float", "Format", "Function",
    "GradientError", "MX", "MissingInputError", "Op", "Overflow", "Precision", "Quantize",
    "RandomStreams", "RangeUpdate", "Scaled", "SharedVariable", "Site", "Ternary",
    "UnusedInputError", "Variable", "config", "dprint", "export_codes", "export_onnx",
    "float_format", "function", "grad", "load", "mark", "nn", "number_format", "optim", "quantize",
    "save", "search_widths", "shared", "show", "straight_through", "tensor", "to_dot",
    "to_networkx", "verify_grad",
]  # fmt: skip
