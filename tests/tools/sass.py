"""Reading the machine code of CUDA kernels."""

import re
import subprocess
import tempfile
from collections import Counter
from importlib.metadata import PackageNotFoundError, files


def machine_code(cubin):
    """The instructions' names, or None without nvdisasm."""
    try:
        program = next(f for f in files("nvidia-cuda-nvdisasm") if f.name == "nvdisasm").locate()
    except PackageNotFoundError:
        return None
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.run(
            [program, "-c", file.name], capture_output=True, text=True, check=True
        )
    return Counter(re.findall(r"\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)", listing.stdout))
