"""The built-in ops, in one file for each family. Programs reach them through `symfx.tensor`.

base.py explains how an op is described. Each file lists its own public names.
"""

# ruff: noqa: F403

from .accumulation import *
from .axes import *
from .base import *
from .branching import *
from .casts import *
from .codes import *
from .collectives import *
from .conv_functions import *
from .convolution import *
from .creation import *
from .cumulative import *
from .dynamic import *
from .elemwise import *
from .estimators import *
from .external import *
from .float16 import *
from .fourier import *
from .indexing import *
from .joins import *
from .linalg import *
from .loops import *
from .markers import *
from .named_products import *
from .nnet import *
from .ordered_products import *
from .pooling import *
from .products import *
from .random import *
from .reductions import *
from .requirements import *
from .rotation import *
from .rounding import *
from .scaling import *
from .shapes import *
from .sorting import *
from .special import *
from .step_draws import *
from .subscripts import *
from .views import *
from .windows import *
