"""The kernels of a call as the page lists them, and how their time divides among the layers."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from symfx import codegen
from symfx.graph import toposort
from symfx.graph.origin import Lineage
from symfx.inspection.profile import TimedLaunch
from symfx.viewer.nodes import PRODUCTS, Item
from symfx.viewer.places import NO_LAYER, Place, Places, earlier_forms


def _place_of(kernel: codegen.Kernel, places: Places) -> Place:
    """A kernel belongs where its product does, or else where most of its elements are computed."""
    elements: Counter[Place] = Counter()
    copied = [x.owner for x in kernel.buffers if x.owner]
    for node in [x for x in kernel.nodes if places.inherited(x)] or copied:
        if (place := places.inherited(node)) is not None:
            place = Place(place.layer or NO_LAYER, place.part)
            if kernel.is_matmul and isinstance(node.op, PRODUCTS):
                return place
            tensors = (*node.inputs, *node.outputs)
            size = max(math.prod(int(n) for n in x.static_shape) for x in tensors)
            elements[place] += 1 if place.part == "counters" else size
    return max(elements, key=elements.__getitem__, default=Place(NO_LAYER, "counters"))


def seconds_by_place(launches: Sequence[TimedLaunch], places: Places) -> Mapping[Place, float]:
    """The time of each place. Kernels that share a launch divide its time by their bytes."""
    seconds: dict[Place, float] = defaultdict(float)
    for launch in launches:
        sizes = [max(1, work.bytes) for work in launch.works]
        for kernel, size in zip(launch.kernels, sizes, strict=True):
            seconds[_place_of(kernel, places)] += launch.seconds * size / sum(sizes)
    return seconds


def kernel_items(launches: Sequence[TimedLaunch], places: Places) -> list[Item]:
    """A row for each launch, which is described by its largest product, or else its largest kernel."""
    every = (node.outputs[0] for launch in launches for k in launch.kernels for node in k.nodes)
    order = {node: place for place, node in enumerate(toposort(every))}
    items = []
    for launch in launches:
        nodes = sorted(
            {x for kernel in launch.kernels for x in kernel.nodes}, key=order.__getitem__
        )
        pairs = zip(launch.kernels, launch.works, strict=True)
        kernel, work = max(pairs, key=lambda pair: (pair[0].is_matmul, pair[1].operations))
        layer, part = _place_of(kernel, places)
        item = {
            "ops": list(dict.fromkeys(str(node.op) for node in nodes)) or ["copy"],
            "layer": layer,
            "part": part,
            "shape": work.shape + f", {launch.runs} times" * (launch.runs > 1),
            "instruction": kernel.instruction,
            "seconds": None if math.isnan(launch.seconds) else launch.seconds,
        }
        items.append(item)
    return items


def kernels_by_lineage(launches: Sequence[TimedLaunch]) -> Mapping[Lineage, set[int]]:
    """For a node of any pass, the numbers of the launches that compute what became of it."""
    numbers = defaultdict(set)
    for number, launch in enumerate(launches):
        for node in (node for kernel in launch.kernels for node in kernel.nodes):
            for lineage in earlier_forms(node):
                numbers[lineage].add(number)
    return numbers
