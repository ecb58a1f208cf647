"""The built-in ops. Each family's file lists its own names. Programs use `symfx.tensor`."""

# ruff: noqa: F403

from .accumulation import *
from .base import *
from .branching import *
from .codes import *
from .convolution import *
from .convolving import *
from .creation import *
from .dynamic import *
from .elemwise import *
from .external import *
from .fourier import *
from .functions import *
from .halves import *
from .indexing import *
from .joins import *
from .keys import *
from .linear import *
from .loops import *
from .markers import *
from .nnet import *
from .pooling import *
from .products import *
from .random import *
from .ranks import *
from .reductions import *
from .rounding import *
from .running import *
from .scaling import *
from .shapes import *
from .sorting import *
from .views import *
from .windows import *
