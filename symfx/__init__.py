"""A Theano-style graph compiler that trains networks in low precision, on the CPU and on CUDA."""

from symfx import _checkout  # noqa: F401

# isort: split
from symfx import codegen, nn, ops, optim, tensor  # noqa: F401
from symfx.checkpoint import CheckpointError, load, save
from symfx.codegen import DeviceError
from symfx.compile import Function, function
from symfx.formats import Accumulator, DynamicFixed, Fixed, Float, float_format
from symfx.gradient import DisconnectedInputError, grad
from symfx.graph import Apply, Constant, Op, Variable
from symfx.ops import Overflow, Quantize, RangeUpdate, mark, quantize, straight_through
from symfx.precision import Precision, Site
from symfx.printing import dprint, to_networkx
from symfx.settings import config
from symfx.signature import MissingInputError, UnusedInputError
from symfx.state import SharedVariable, shared
from symfx.streams import RandomStreams
from symfx.verify import GradientError, verify_grad

__version__ = "0.1.0"
__all__ = [
    "Accumulator", "Apply", "CheckpointError", "Constant", "DeviceError", "DisconnectedInputError", "DynamicFixed",
    "Fixed", "Float", "Function", "GradientError", "MissingInputError", "Op", "Overflow",
    "Precision", "Quantize", "RandomStreams", "RangeUpdate", "SharedVariable", "Site",
    "UnusedInputError", "Variable", "config", "dprint", "float_format", "function", "grad", "load",
    "mark", "nn", "optim", "quantize", "save", "shared", "straight_through", "tensor",
    "to_networkx", "verify_grad",
]  # fmt: skip
