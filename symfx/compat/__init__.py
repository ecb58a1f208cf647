"""Run Theano programs: after `install()`, `import theano` gives symfx under Theano's names.

`python -m symfx.compat script.py` calls it. Importing symfx, or this package, changes nothing.
"""

from __future__ import annotations

import sys

from symfx.compat import functions, promotion, pylearn2
from symfx.compat.flags import config
from symfx.compat.importing import Finder
from symfx.compat.members import add_members
from symfx.compat.names import modules
from symfx.compat.removed import restore_names
from symfx.graph.operators import Operators
from symfx.precision import Precision

__all__ = ["install"]


def install(precision: Precision | None = None, round_away: bool = False) -> None:
    """Make `import theano` resolve to symfx in this process, with Theano's dtype rules.

    The names that Python and NumPy have removed since Theano's day come back too.
    `precision` applies to every function that the program compiles. With `round_away`, `T.round`
    takes ties away from zero, as it did before Theano 0.9.
    """
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):
        if "theano" in sys.modules:
            raise ImportError("Theano has been imported already; call install() before that")
        restore_names()
        add_members()
        contents = modules() | pylearn2.modules()
        promotion.apply_to_operators(contents["theano.tensor"])
        Operators.evaluator = functions.for_eval  # type: ignore[method-assign, assignment]
        sys.meta_path.insert(0, Finder(contents))
    config.precision = precision
    config.round_away = round_away
