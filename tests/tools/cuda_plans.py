"""Plan a benchmark's network at its full size, and print facts about its kernels as JSON.

    VGPU_SMS=132 tests/vgpu/run python tests/tools/cuda_plans.py transformer fp8 [--compile]

Nothing runs. With --compile, each launch's machine code is read too.
"""

import argparse
import json
import sys

from symfx.codegen import cache
from symfx.codegen.cuda.launch import FusedLaunch
from symfx.codegen.cuda.loader import job_of, load_kernels

from tools.sass import machine_code
from tools.support import ROOT

sys.path.append(str(ROOT / "benchmarks"))
import networks  # noqa: E402


def launches_of(function):
    executable = function._latest.latest[-1].variant.executable
    commands = [command for command in executable.commands if isinstance(command.work, FusedLaunch)]
    with executable.device:
        load_kernels([launch for _, launch in commands])
    return [
        {
            "labels": [kernel.label for kernel in kernels],
            "products": [
                kernel.main_reduction.instruction for kernel in kernels if kernel.is_matmul
            ],
            "instructions": machine_code(cache.load(job_of(launch).key).partition(b"\n")[2]),
        }
        for kernels, launch in commands
    ]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("network", choices=networks.NETWORKS)
    parser.add_argument("format", choices=networks.FORMATS)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    function = networks.symfx_function(networks.NETWORKS[args.network](1), args.format, "cuda")
    kernels = [record._asdict() for record in function.kernels()]
    return {"kernels": kernels, "launches": launches_of(function) if args.compile else []}


if __name__ == "__main__":
    print(json.dumps(main()))
