"""The table of everything that a release called by another name.

Programs and pickles of that release keep working, because `install` makes each old name stand for
the new one. symfx itself never uses an old name. All paths here lie below `symfx`.
"""

from __future__ import annotations

import importlib
import pkgutil
import sys
from types import ModuleType
from typing import Any

MODULES = {
    "backprop": "autodiff.backprop",
    "checkpoint": "compile.checkpoint",
    "checks": "util.checks",
    "cloning": "tensor.clone",
    "concrete": "codegen.static_graph",
    "dtypes": "util.dtypes",
    "elementwise": "tensor.user_elemwise",
    "files": "util.files",
    "inspection.comparing": "inspection.check",
    "inspection.profiling": "inspection.profile",
    "launcher": "util.mpi_env",
    "loops.backward": "autodiff.scan",
    "loops.host": "passes.host_loops",
    "loops.interface": "tensor.scan",
    "loops.lifting": "passes.vectorise",
    "loops.motion": "passes.licm",
    "operators": "graph.operators",
    "ops.convolving": "ops.conv_functions",
    "ops.functions": "ops.special",
    "ops.halves": "ops.float16",
    "ops.keys": "ops.subscripts",
    "ops.linear": "ops.linalg",
    "ops.ranks": "ops.collectives",
    "ops.running": "ops.cumulative",
    "origin": "graph.origin",
    "parallel.partition": "passes.partition",
    "parallel.plan": "runtime.data_parallel",
    "parallel.shards": "passes.sharding",
    "parallel.totals": "passes.all_reduce",
    "planning.accumulating": "passes.accumulators",
    "planning.grids": "passes.fixed_point_analysis",
    "planning.interpret": "passes.interpreter",
    "planning.narrowing": "passes.integer_matmul",
    "planning.plan": "runtime.plan",
    "planning.program": "runtime.program",
    "planning.specialise": "passes.specialise",
    "planning.staging": "passes.staging",
    "planning.widening": "passes.float16",
    "precision.equipment": "passes.rounding_noise",
    "precision.layers": "precision.roles",
    "precision.operands": "passes.operands",
    "rewrite": "graph.rewrite",
    "settings": "util.settings",
    "signature": "compile.signature",
    "stabilise": "passes.stabilise",
    "state": "graph.shared",
    "streams": "tensor.random",
    "tables": "util.tables",
    "untrusted": "util.untrusted",
    "verify": "compile.verify",
}

NAMES = {
    "codegen.container": "codegen:matmul_instruction",
    "compile.Function": "compile.functions:Function",
    "compile.function": "compile.functions:function",
    "formats.scaled.MX": "formats:MX",
    "graph._output_of_last": "graph.basic:_output_of_last",
    "graph._restored": "graph.basic:_restored",
    "ops.PowerScale": "ops:ScaleOfPeak",
    "ops.Running": "ops:Cumulative",
    "ops.accumulation.OrderedDot": "ops:OrderedDot",
    "ops.rounding.quantize": "ops:quantize",
    "ops.rounding.Own": "ops.rounding:QuantizerState",
    "ops.running.Running": "ops:Cumulative",
    "ops.scaling.PowerScale": "ops:ScaleOfPeak",
    "parallel.DividedPlan": "runtime.data_parallel:DataParallelPlan",
    "precision.site.Meter": "precision.site:RangeStats",
}

MEMBERS = {
    "formats:Format": {"grid": "runtime_params", "check_grid": "check_params"},
    "graph:Variable": {"extents": "static_shape"},
    "ops:Primitive": {"tallies": "is_side_reduction", "tally": "side_reduction"},
    "ops:Quantize": {"grid": "runtime_params"},
}
"""The renamed members of each class. A subclass may override either name."""

FIELDS = {
    "Precision": {"_formats": "formats", "_overrides": "overrides"},
    "PrecisionState": {
        "_calibration": "calibration",
        "_counters": "counters",
        "_data": "data",
        "_floats": "left_in_float",
        "_made": "known_sites",
        "_matched": "matched",
        "_names": "names",
        "_parameters": "parameters",
        "_range_program": "_range_rule",
        "_sites": "sites",
        "_steps": "steps",
        "_trainer": "trainer",
    },
    "QuantizerState": {"_histories": "histories"},
    "Site": {
        "_gradient": "gradient",
        "_grid": "runtime_params",
        "_histories": "histories",
        "_meter": "stats",
        "format": "_format",
    },
}
"""The renamed attributes of instances, as pickles hold them."""

PASSES = {
    "count": "instrument",
    "equip": "attach_scales",
    "merge": "cse",
    "merge_forward": "cse_forward",
    "narrow": "lower_to_integers",
}
"""The names by which `fn.passes` and `dprint(after=...)` also know a pass."""


def current_fields(owner: str, state: dict[str, Any]) -> dict[str, Any]:
    """The pickled state of an instance of the class `owner`, under today's names."""
    return {FIELDS[owner].get(name, name): value for name, value in state.items()}


def install() -> None:
    """Make the old names work. `symfx/__init__.py` calls this once, after its imports."""
    for old, new in MODULES.items():
        _add_module(f"symfx.{old}", importlib.import_module(f"symfx.{new}"))
    for old, new in NAMES.items():
        module, _, name = f"symfx.{old}".rpartition(".")
        setattr(importlib.import_module(module), name, pkgutil.resolve_name(f"symfx.{new}"))
    for owner, members in MEMBERS.items():
        _add_members(pkgutil.resolve_name(f"symfx.{owner}"), members)


def _add_module(path: str, module: ModuleType) -> None:
    parent, _, name = path.rpartition(".")
    if parent not in sys.modules:  # The whole package is gone.
        _add_module(parent, ModuleType(parent))
    sys.modules[path] = module
    # `symfx.elementwise` is a class as well as an old module, and the class comes first.
    vars(sys.modules[parent]).setdefault(name, module)


def _add_members(base: Any, members: dict[str, str]) -> None:
    """Give each member both names, in `base` and in all its subclasses, now and later."""

    def add_to(cls: Any) -> None:
        for old, new in members.items():
            if old in vars(cls):
                setattr(cls, new, vars(cls)[old])
            elif new in vars(cls):
                setattr(cls, old, vars(cls)[new])
        for subclass in cls.__subclasses__():
            add_to(subclass)

    def init_subclass(cls: Any, /, **options: Any) -> None:
        super(base, cls).__init_subclass__(**options)
        add_to(cls)

    add_to(base)
    base.__init_subclass__ = classmethod(init_subclass)
