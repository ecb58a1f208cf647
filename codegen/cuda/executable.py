"""A plan's kernels, bound to device memory and captured as one CUDA graph."""

from __future__ import annotations

from typing import Any

import numpy as np
from cuda.bindings import driver

from symfx.dtypes import Array
from symfx.graph import Variable
from symfx.specialise import Concrete, Guard
from symfx.state import SharedVariable

from ..errors import GuardFailed
from ..memory import Layout, constants_of
from ..schedule import schedule
from .device import DeviceArray, api, get_device
from .launch import HEADER, Launch
from .loader import load_kernel
from .skeletons import THREADS, routine_for

OPERAND_COST = 0  # every tile of a product loads its operands again, so they are stored first


class CudaExecutable:
    """A call uploads the arguments and launches the graph. It waits only to return an output.

    A guard that fires in a call with no output stays raised, so that this and the later calls
    update nothing, until the host next reads from the device and reports it.
    """

    def __init__(self, graph: Concrete) -> None:
        self.graph, self.device = graph, get_device()
        self.device.activate()
        self.schedule = plan = schedule(graph, OPERAND_COST)
        self.launches = [
            Launch([routine_for(kernel, self.device.multiprocessors) for kernel in wave])
            for wave in plan.waves
        ]
        functions = [load_kernel(f"{HEADER}\n\n{launch.source()}") for launch in self.launches]

        constants, layout = constants_of(plan.kernels), Layout()
        layout.append([plan.flag, *graph.arguments, *plan.outputs, *constants])
        zeroed = layout.append(plan.totals, alignment=8)
        layout.share(plan.waves, graph.state)
        self.arena = DeviceArray([layout.size], "uint8")
        self.addresses = {x: self.arena.address + at for x, at in layout.offsets.items()}
        self.device.clear(self.addresses[plan.flag], 4)
        for constant in constants:
            self.device.upload(self.addresses[constant], constant.data)
        self.entries = [entry for launch in self.launches for entry in launch.table]
        self.table = DeviceArray([len(self.entries)], "int64")
        self.moves = -1
        self.captured = self._capture(functions, zeroed)
        self.waits = bool(graph.outputs) or any(guard.node is None for guard in graph.guards)

    def _capture(self, functions: list[Any], zeroed: range) -> Any:
        stream, table = self.device.stream, np.array([self.table.address], "int64")
        parameters = np.array([table.ctypes.data], "int64")
        api(
            "cuStreamBeginCapture",
            stream,
            driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
        )
        try:
            self.device.clear(self.arena.address + zeroed.start, len(zeroed))
            for launch, function in zip(self.launches, functions, strict=True):
                grid = (launch.blocks, 1, 1, THREADS, 1, 1, launch.shared_bytes)
                api("cuLaunchKernel", function, *grid, stream, parameters.ctypes.data, 0)
                table += 8 * len(launch.table)
        finally:
            captured = api("cuStreamEndCapture", stream)
        instance = api("cuGraphInstantiate", captured, 0)
        api("cuGraphDestroy", captured)
        self.device.release_with(self, "cuGraphExecDestroy", instance)
        return instance

    def _bind_state(self) -> None:
        for x, source in self.graph.state.items():
            if isinstance(source.buffer, np.ndarray):
                source.move(DeviceArray.of(source.buffer))
            assert isinstance(source.buffer, DeviceArray)
            self.addresses[x] = source.buffer.address
        words = [self.addresses[e] if isinstance(e, Variable) else e for e in self.entries]
        self.table.write(np.array(words, "int64"))
        self.moves = SharedVariable.moves

    def run(self, arguments: list[Array]) -> list[Array]:
        device = self.device
        device.activate()
        if self.waits:
            device.raise_earlier_failure()
        if self.moves != SharedVariable.moves:
            self._bind_state()
        for x, array in zip(self.graph.arguments, arguments, strict=True):
            device.upload(self.addresses[x], array)
        api("cuGraphLaunch", self.captured, device.stream)
        if self.graph.guards and not self.waits:
            device.unchecked[self._raise_if_failed] = None
        elif self.graph.guards and (guard := self._failed_guard()):
            raise GuardFailed(guard)
        return [
            device.download(self.addresses[x], x.extents, x.dtype) for x in self.schedule.outputs
        ]

    def _failed_guard(self) -> Guard | None:
        flag = self.addresses[self.schedule.flag]
        code = int(self.device.download(flag, [], "int32"))
        if not code:
            return None
        self.device.clear(flag, 4)
        return self.graph.guards[code - 1]

    def _raise_if_failed(self) -> None:
        if guard := self._failed_guard():
            raise guard.error(" in an earlier call, and that function has updated nothing since")

    def source(self) -> str:
        launches = enumerate(self.launches)
        return "\n\n".join([HEADER, *(launch.source(f"kernel{n}", True) for n, launch in launches)])
