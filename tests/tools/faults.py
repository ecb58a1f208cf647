"""Faults to plant in the compiler, for mutants.py.

Each wraps a function, so none depends on how that function is written. A process of the test suite
plants the fault that SYMFX_TEST_FAULT names, and the processes that it starts inherit the variable.
"""

import ast
import functools
import os
import pkgutil
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from symfx import ops
from symfx.graph import Constant, operands, producer
from symfx.graph.rewrite import remake

VARIABLE = "SYMFX_TEST_FAULT"


class Fault(NamedTuple):
    """A fault, and the tests that must catch it."""

    what: str

    wrappers: dict[str, Callable]
    """For each dotted name, a function that takes the right function and then its arguments."""

    tests: list[str]
    """The files to run, so that catching it does not take the whole suite."""

    on_cuda: bool = False
    """Whether the tests run on CUDA, under vgpu."""

    def plant(self, monkeypatch):
        """Wrap the fault's functions, until `monkeypatch` undoes it."""
        for name, wrapper in self.wrappers.items():
            path, _, attribute = name.rpartition(".")
            owner = pkgutil.resolve_name(path)
            monkeypatch.setattr(owner, attribute, wrapped(getattr(owner, attribute), wrapper))


def wrapped(right, wrapper):
    """Bind a wrapper to the right function. Unlike a partial, the result can be a method."""
    return lambda *args, **named: wrapper(right, *args, **named)


def flip_log_sigmoid(right, graph, *args):
    """Rewrite log(sigmoid(z)) as -softplus(z), where -softplus(-z) is right."""

    def visit(node, inputs):
        if node.op == ops.log and producer(inputs[0]) == ops.sigmoid:
            return [-ops.softplus(*operands(inputs[0]))]
        return remake(node, inputs)

    return right(graph.rewritten(visit), *args)


def merge_zeros(right, keep=()):
    """Merge constants that are equal as numbers, and not only as bytes."""
    visit = right(keep)
    constants = {}

    def first_equal(x):
        if not isinstance(x, Constant) or x in keep:
            return x
        return constants.setdefault((x.type, x.varying, (x.data + 0).tobytes()), x)

    return lambda node, inputs: visit(node, [first_equal(x) for x in inputs])


def skip_parameters(right, x, gradient, sites):
    """Leave the gradients of parameters unrounded."""
    return gradient if x in sites.parameter_gradients else right(x, gradient, sites)


def overrate_accumulator(right, device):
    """Say that the instruction's accumulator holds four times what it does."""
    return [own._replace(largest_sum=4 * own.largest_sum) for own in right(device)]


def ignore_index(right, node, row_ndim):
    """Take any constant row for the last."""
    as_if_last = SimpleNamespace(op=node.op, inputs=[*node.inputs[:-1], ops.cast(-1, "int64")])
    return isinstance(node.inputs[-1], Constant) and right(as_if_last, row_ndim)


def take_largest_count(right, node, parts, *args):
    """Combine the ranks' counts of overflows by their maximum."""
    if not isinstance(node.op, ops.Overflow):
        return right(node, parts, *args)
    return [ops.Exchange("max")(own) for own in node.op(*parts, return_list=True)]


def call_every_read_aligned(right, *args):
    """Say that a kernel reads every buffer only at its own position."""
    return dict.fromkeys(right(*args), True)


def do_nothing(right, *args):
    """Skip the right function."""
    return None


def free_early(right, layout, steps, *args, **named):
    """Lay buffers out as if each were last used one step before it is."""
    used = [[x for kernel in step for x in kernel.buffers] for step in steps]
    first = {x: number for number in reversed(range(len(used))) for x in used[number]}
    last = {x: number for number in range(len(used)) for x in used[number]}
    shortened = [[] for _ in steps]
    for x in last:
        shortened[first[x]].append(x)
        shortened[max(first[x], last[x] - 1)].append(x)
    steps = [[SimpleNamespace(buffers=buffers)] for buffers in shortened]
    return right(layout, steps, *args, **named)


class DropWrapping(ast.NodeTransformer):
    """Turns `int8(a + b)` into `a + b`, which Numba computes in 64 bits."""

    SMALL = {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32)}

    def visit_Call(self, node):
        self.generic_visit(node)
        if ast.unparse(node.func) in self.SMALL and isinstance(node.args[0], ast.BinOp):
            return node.args[0]
        return node


def keep_whole_words(right, packing, count):
    """Make the mask that keeps the first terms of a word keep them all."""
    return right(packing, count + packing.group)


def drop_rest(right, emitter, loop):
    """End a loop with its last whole vector."""
    if loop.has_rest:
        loop.stop = loop.stop - (loop.stop - loop.start) % loop.lanes
    return right(emitter, loop)


class DropBarrier(ast.NodeTransformer):
    """Removes a loop's barrier between two branches, which write and read a reduction's tree."""

    def visit_For(self, node):
        self.generic_visit(node)
        body = node.body
        for position in range(1, len(body) - 1):
            before, statement, after = body[position - 1 : position + 2]
            is_barrier = ast.unparse(statement) == "cuda.syncthreads()"
            if is_barrier and isinstance(before, ast.If) and isinstance(after, ast.If):
                body[position] = ast.Pass()
        return node


def in_kernels(transformer):
    """The wrappers that rewrite each generated CUDA kernel before it is compiled.

    A kernel that changes gets another key, so the cache never serves it as a sound one.
    """

    @functools.cache
    def rewritten(source):
        tree = ast.parse(source)
        before = ast.unparse(tree)
        after = ast.unparse(transformer.visit(tree))
        return source if after == before else after

    def digest(right, *parts):
        return right(*[rewritten(x) if isinstance(x, str) and "def " in x else x for x in parts])

    def run_source(right, key, source):
        return right(key, rewritten(source))

    def no_workers(right):
        return 1  # A worker would compile the sound kernel.

    return {
        "symfx.codegen.cache.digest": digest,
        "symfx.codegen.cache.run_source": run_source,
        "symfx.codegen.workers.thread_count": no_workers,
    }


FAULTS = [
    Fault(
        "log(sigmoid) has the wrong sign",
        {"symfx.passes.pipeline.stabilise": flip_log_sigmoid},
        ["autodiff/test_gradient.py", "cases/test_compiler.py"],
    ),
    Fault(
        "0.0 and -0.0 are merged",
        {"symfx.passes.cse.merging": merge_zeros},
        ["system/test_constants.py"],
    ),
    Fault(
        "a parameter's gradient is not rounded",
        {"symfx.passes.gradients.round_gradient": skip_parameters},
        ["precision/test_precision.py"],
    ),
    Fault(
        "sums of codes are flushed too late",
        {"symfx.codegen.matmul_instructions": overrate_accumulator},
        ["passes/test_integer_matmul.py"],
    ),
    Fault(
        "a loop's last state is taken for any row",
        {"symfx.passes.licm._takes_last_row": ignore_index},
        ["tensor/test_scan.py"],
    ),
    Fault(
        "ranks do not sum their counters",
        {"symfx.passes.partition.all_reduce": take_largest_count},
        ["parallel/test_parallel.py"],
    ),
    Fault(
        "a kernel is joined by a reader of other positions",
        {"symfx.codegen.lowering.Lowering.reads": call_every_read_aligned},
        ["codegen/test_kernels.py", "system/test_fuzzer.py"],
    ),
    Fault(
        "an update does not wait for the readers of the old value",
        {"symfx.codegen.schedule.UpdatePlacer.place": do_nothing},
        ["cases/test_compiler.py", "system/test_fuzzer.py"],
    ),
    Fault(
        "a buffer's memory is reused by its last reader",
        {"symfx.codegen.memory.MemoryLayout.share": free_early},
        ["codegen/test_kernels.py", "ops/test_convolution.py"],
    ),
    Fault(
        "small integers do not wrap",
        in_kernels(DropWrapping()),
        ["tensor/test_random.py"],
        on_cuda=True,
    ),
    Fault(
        "the CPU skips the iterations that fill no vector",
        {"symfx.codegen.cpu.emitter.CpuEmitter.vectors": drop_rest},
        ["codegen/test_kernels.py"],
    ),
    Fault(
        "the CPU leaves a stale term after an odd number of codes",
        {"symfx.codegen.cpu.tiles.Packing.mask": keep_whole_words},
        ["passes/test_integer_matmul.py"],
    ),
    Fault(
        "a CUDA reduction lacks a barrier",
        in_kernels(DropBarrier()),
        ["codegen/test_kernels.py"],
        on_cuda=True,
    ),
]


def plant_chosen_fault():
    """Plant the fault whose number is in the environment, if any is, for the rest of the process."""
    if number := os.environ.get(VARIABLE):
        FAULTS[int(number)].plant(pytest.MonkeyPatch())
