"""The compiler's pipeline: every pass from a user's graph to kernels, in order.

1. `run_graph_passes` runs once for each function, before any shape is known.
2. `add_rounding_state` finishes that graph. A calibration has a version of its own.
3. `split_into_stages` cuts it wherever the host has to step in.
4. `run_shape_passes` runs on each stage, once for each new set of shapes. NumPy runs its result.
5. `divide_among_ranks` gives each process of an MPI job its share.
6. `generate_kernels` lowers the graph, and hands it to a target.

Each pass is a function from graph to graph. Its result is logged under a name, by which
`fn.passes`, `dprint(after=...)` and the viewer show it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from symfx import codegen, ops
from symfx.codegen import Guard, StaticGraph
from symfx.graph import Constant, Variable, toposort
from symfx.graph.rewrite import Graph
from symfx.passes.accumulators import lower_accumulators, set_accumulators, split_operands
from symfx.passes.cse import cse, drop_identities
from symfx.passes.float16 import widen_float16
from symfx.passes.givens import apply_givens
from symfx.passes.gradients import detach, differentiate, named
from symfx.passes.guards import add_guards, take_host_guards
from symfx.passes.host_loops import Compiler, with_host_loops
from symfx.passes.instrument import instrument
from symfx.passes.integer_matmul import lower_to_integers
from symfx.passes.licm import licm
from symfx.passes.log import PassLog
from symfx.passes.narrow_operands import NarrowAnalysis, move_scales_out
from symfx.passes.operands import round_per_product
from symfx.passes.options import Options
from symfx.passes.partition import partition
from symfx.passes.quantize import insert_quantizers
from symfx.passes.recipes import apply_recipes
from symfx.passes.rounding import Rounding
from symfx.passes.rounding_noise import seed_rounding, tie_draws
from symfx.passes.running_sums import split_running_sums
from symfx.passes.scales import attach_scales
from symfx.passes.simplify import expand
from symfx.passes.specialise import Specialised, specialise
from symfx.passes.stabilise import stabilise
from symfx.passes.staging import Stage, split
from symfx.passes.transposes import share_rounding
from symfx.precision import Precision
from symfx.precision.state import PrecisionState
from symfx.util.dtypes import Array


def run_graph_passes(
    graph: Graph, precision: Precision | None, draft: PrecisionState, log: PassLog
) -> tuple[Graph, Rounding]:
    """Stabilise and round the forward graph, and then differentiate it."""
    graph = log.add("input", graph)
    graph = log.add("detach", detach(graph))
    graph = log.add("stabilise", stabilise(graph, named(graph)))
    graph = log.add("cse_forward", cse(graph, keep=named(graph)))
    rounding = Rounding(graph, precision, draft)  # This analysis finds the sites.
    graph = log.add("quantize", insert_quantizers(graph, rounding.sites))
    rounding.note_loops(graph)
    graph = log.add_if_changed("tie_draws", graph, tie_draws(graph, rounding.sites))
    graph = log.add("grad", differentiate(graph, rounding.sites))
    graph = log.add("givens", apply_givens(graph))
    graph = log.add_if_changed("recipes", graph, apply_recipes(graph, rounding.sites))
    rounding.note_products(graph)
    graph = log.add("cse", cse(drop_identities(graph)))
    graph = log.add("operands", round_per_product(graph, rounding.sites, rounding.sums_elements))
    rounding.note_result(graph)
    return graph, rounding


def add_rounding_state(
    graph: Graph,
    rounding: Rounding,
    log: PassLog,
    accumulates: bool = True,
    rule: str | None = None,
) -> Graph:
    """Add what rounding needs at run time: accumulators, noise, scales and counters.

    A calibration does not `accumulate` narrowly, and counts by its own `rule`.
    """
    trains = rounding.sites.trains
    op_for = rounding.accumulated if accumulates else lambda product: None
    graph = log.add("set_accumulators", set_accumulators(graph, op_for))
    graph = log.add("seed_rounding", seed_rounding(graph, rounding.seed, trains, rounding.counters))
    graph = log.add("attach_scales", attach_scales(graph, trains, rounding.draft.new_histories))
    graph = log.add_if_changed("split_operands", graph, split_operands(graph))
    return log.add("instrument", instrument(graph, rounding.sites, rounding.products, rule))


def split_into_stages(graph: Graph, compile_body: Compiler, log: PassLog) -> list[Stage]:
    """Cut the graph at users' ops, at loops that the host steps through, and at dynamic shapes."""
    graph = log.add_if_changed("float16", graph, widen_float16(graph))
    graph = log.add_if_changed("host_loops", graph, with_host_loops(graph, compile_body))
    return split(graph)


def run_shape_passes(
    graph: Graph,
    shapes: Mapping[Variable, Sequence[int]],
    extents: Mapping[Variable, Constant],
    arguments: Mapping[Variable, Array],
    options: Options,
    log: PassLog,
) -> Specialised:
    """Specialise a stage to its leaves' `shapes`, and to the `extents` that earlier stages computed.

    The first call's `arguments` show which of them are masks.
    """
    static, resized = specialise(graph, shapes, extents)
    static = log.add("specialise", licm(static))
    result = Specialised(static, options, resized)
    if any(isinstance(node.op, ops.Accumulated) for node in toposort(static.roots)):
        lowered, masks = lower_accumulators(static, result.types(arguments), options.exact)
        result = replace(
            result, graph=log.add("accumulate", lowered), masks=masks, unlowered=static
        )
    return result


def divide_among_ranks(specialised: Specialised, log: PassLog) -> StaticGraph:
    """This rank's share of the graph, with `Exchange` nodes where the ranks must meet."""
    options = specialised.options
    assert options.ranks is not None
    share = partition(specialised.graph, specialised.types({}), options.ranks, options.exact)
    return log.add("partition", share)


class Kernels(NamedTuple):
    """A graph's kernels, and the guards that the host tests before it launches them."""

    executable: codegen.Executable
    host_guards: Sequence[Guard]


def generate_kernels(
    specialised: Specialised, arguments: Mapping[Variable, Array], codes: bool, log: PassLog
) -> Kernels:
    """Lower the graph to what a target can fuse and emit, which `codegen.Schedule` goes on with.

    The kernels assume that those `arguments` which are masks stay so, and may multiply `codes`.
    """
    options = specialised.options
    instructions = []
    if codes and options.integer_matmul:
        instructions = codegen.matmul_instructions(options.device)
    narrow = NarrowAnalysis(specialised.types(arguments))

    graph = add_guards(specialised.graph, specialised.finite)
    if not options.exact:
        moved = move_scales_out(graph, narrow, instructions)
        graph = log.add_if_changed("move_scales_out", graph, moved)
    shared = share_rounding(graph, moves_transposes=options.device == "cuda")
    graph = log.add_if_changed("share_rounding", graph, shared)
    graph = log.add("expand", expand(graph))
    graph = log.add(
        "lower_to_integers", lower_to_integers(graph, narrow, instructions, options.exact)
    )
    graph = replace(graph, ordered=options.exact)
    host_guards: Sequence[Guard] = ()
    if options.device == "cuda":
        graph, host_guards = take_host_guards(graph)
        if not options.exact:
            graph = log.add("split_k", codegen.split_k(graph))
        graph = log.add_if_changed("split_running_sums", graph, split_running_sums(graph))
    graph = replace(graph, fused=options.fusion, outputs_on_device=options.outputs_on_device)
    return Kernels(codegen.executable(graph, options.device, options.lazy), host_guards)
