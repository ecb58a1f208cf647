"""Time the paper's step and a transformer on a GPU, each against its peers.

python benchmarks/gpu.py
"""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
COMMANDS = [
    "peers/run.py --workload pi_mnist --format dfxp --peer symfx_step --peer torch_compile",
    "networks.py --network transformer --format fp8 mxfp8",
]


def main():
    for command in COMMANDS:
        script, *options = command.split()
        arguments = [sys.executable, HERE / script, "--device", "cuda", *options]
        subprocess.run(arguments, env=os.environ | {"PEERS_INPUTS": "fixed"}, check=True)


if __name__ == "__main__":
    main()
