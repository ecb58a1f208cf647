"""Train the paper's dense network for three steps, and print facts about that as JSON.

    VGPU_SMS=132 tests/vgpu/run python tests/tools/cuda_step.py [--narrow] [--exact] [--device cpu]

On CUDA, they are what the last step asked of the driver, and what each kernel is made of.
"""

import argparse
import ctypes
import json
from dataclasses import replace

import numpy as np

from symfx import data, nn
from symfx.codegen import cache
from symfx.paper import feed, model, tasks

from tools.sass import machine_code

WAITING = ["syncs", "bytes_to_host", "allocations", "frees", "kernel_launches", "module_loads"]


def kernel_facts(function):
    from cuda.bindings import driver

    from symfx.codegen.cuda.device import api
    from symfx.codegen.cuda.loader import job_of

    executable, facts = function._latest.latest[-1].variant.executable, []
    for kernels, launch in executable.commands:
        cubin = cache.load(job_of(launch).key).partition(b"\n")[2]  # vgpu appends the PTX to it
        registers, local = (
            api(
                "cuFuncGetAttribute",
                getattr(driver.CUfunction_attribute, name),
                executable.residence.functions[launch],
            )
            for name in ("CU_FUNC_ATTRIBUTE_NUM_REGS", "CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES")
        )
        products = [
            {
                "extents": [loop.extent for loop in (*k.axes, *k.inner_loops)],
                "blocks": r.units,
                "source": r.text,
            }
            for k, r in zip(kernels, launch.sources, strict=True)
            if k.is_matmul
        ]
        facts.append(
            {
                "registers": registers,
                "local": local,
                "shared": launch.shared_bytes,
                "float64": b".f64" in cubin,
                "products": products,
                "side_reductions": sum(len(k.side_reductions) for k in kernels),
                "instructions": machine_code(cubin),
            }
        )
    return facts


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--narrow", action="store_true")
    parser.add_argument("--exact", action="store_true", help="and calibrate for a step")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    task, sample = tasks.TASKS["pi_mnist"], data.load("mnist", data.SAMPLE)
    task = replace(task, hidden=[nn.Maxout(12, 5)]) if args.narrow else task
    chosen = {"quantize_inputs": True, "exact": args.exact, "initial_range": 1}
    settings = tasks.settings_for("pi_mnist", "dfxp", sample, chosen)
    network = model.Network(
        task, settings, feed.Feed(sample, 100, None), args.device, settings.precision()
    )
    *batches, last = np.arange(300).reshape(3, 100)
    if args.exact:
        with network.precision.calibrating("paper", []):
            network.train(last, 0.05, 0.5)
    for rows in batches:
        network.train(rows, 0.05, 0.5)
    network.state_sha256()  # waits
    if args.device != "cuda":
        network.train(last, 0.05, 0.5)
        return {"state": network.state_sha256()}
    vgpu = ctypes.CDLL("libcuda.so.1")
    vgpu.vgpuCounter.restype = ctypes.c_int64
    vgpu.vgpuResetCounters()
    network.train(last, 0.05, 0.5)
    counters = {name: vgpu.vgpuCounter(name.encode()) for name in [*WAITING, "graph_launches"]}
    state = network.state_sha256()
    counters["kernels_run"] = vgpu.vgpuCounter(b"kernels_run")
    return {"counters": counters, "state": state, "kernels": kernel_facts(network.train)}


if __name__ == "__main__":
    print(json.dumps(main()))
