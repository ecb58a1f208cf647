"""Print what one training step asks of the driver, and the state after it, as JSON.

    tests/vgpu/run python tests/cuda_step.py [--full]

The network is the paper's, with narrower layers unless --full is given.
"""

import ctypes
import json
import sys
from dataclasses import replace

import numpy as np

from symfx import data, nn
from symfx.paper import feed, model, tasks

WAITING = ["syncs", "bytes_to_host", "allocations", "frees", "kernel_launches", "module_loads"]


def main():
    vgpu = ctypes.CDLL("libcuda.so.1")
    vgpu.vgpuCounter.restype = ctypes.c_int64
    task, sample = tasks.TASKS["pi_mnist"], data.load("mnist", data.SAMPLE)
    if "--full" not in sys.argv:
        task = replace(task, hidden=[nn.Maxout(12, 5)] * 2)
    settings = tasks.settings_for("pi_mnist", "dfxp", sample, {})
    network = model.Network(task, settings, feed.Feed(sample, 100, None), "cuda")
    for rows in np.arange(300).reshape(3, 100):
        network.state_sha256()  # waits for the earlier steps
        vgpu.vgpuResetCounters()
        network.train(rows, 0.05, 0.5)
    counters = {name: vgpu.vgpuCounter(name.encode()) for name in [*WAITING, "graph_launches"]}
    state = network.state_sha256()
    counters["kernels_run"] = vgpu.vgpuCounter(b"kernels_run")
    print(json.dumps({"counters": counters, "state": state}))


if __name__ == "__main__":
    main()
