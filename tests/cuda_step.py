"""Print what one training step asks of the driver, and the state after it, as JSON.

    tests/vgpu/run python tests/cuda_step.py [--full]

The network is the paper's, with narrower layers unless --full is given.
"""

import ctypes
import json
import sys

import numpy as np

from symfx.paper import mnist, model, training

WAITING = ["syncs", "bytes_to_host", "allocations", "frees", "kernel_launches", "module_loads"]


def main():
    vgpu = ctypes.CDLL("libcuda.so.1")
    vgpu.vgpuCounter.restype = ctypes.c_int64
    layers = model.PI_MNIST
    if "--full" not in sys.argv:
        layers = [layer._replace(units=min(layer.units, 12)) for layer in layers]
    precision = training.precision_for("dfxp", batches=5)
    network = model.Network(
        layers, mnist.load(mnist.SAMPLE), precision, "cuda", np.random.RandomState(0)
    )
    for rows in np.arange(300).reshape(3, 100):
        network.state_sha256()  # waits for the earlier steps
        vgpu.vgpuResetCounters()
        network.train(rows, 0.05, 0.5)
    counters = {name: vgpu.vgpuCounter(name.encode()) for name in [*WAITING, "graph_launches"]}
    state = network.state_sha256()
    print(
        json.dumps(
            {
                "counters": counters | {"kernels_run": vgpu.vgpuCounter(b"kernels_run")},
                "state": state,
            }
        )
    )


if __name__ == "__main__":
    main()
