"""From PTX to a cubin. A driver would refuse PTX from a newer toolkit, so it is assembled here.

As a program, this assembles its standard input for the architecture that its argument names.
"""

from __future__ import annotations

import sys

from cuda.bindings import nvjitlink
from cuda.core import Linker, LinkerOptions, ObjectCode

from ..errors import DeviceError
from ..workers import run_apart
from .toolchain import installed_toolkit, versions


def assemble(ptx: bytes, architecture: str) -> bytes:
    """Assemble in this process; or in another, if a library has brought its own nvJitLink here.

    A CUDA 12 PyTorch does that, and its version cannot read newer PTX.
    """
    toolkit = installed_toolkit()
    wanted = versions().get(toolkit.linker) if toolkit else None
    if wanted is None or wanted.startswith("{}.{}.".format(*nvjitlink.version())):
        return _assemble_here(ptx, architecture)
    result = run_apart(__name__, [architecture], ptx)
    if result.returncode:
        raise DeviceError(f"nvJitLink failed: {result.stderr.decode(errors='replace')[-500:]}")
    return result.stdout


def _assemble_here(ptx: bytes, architecture: str) -> bytes:
    linker = Linker(ObjectCode.from_ptx(ptx), options=LinkerOptions(arch=architecture))
    return bytes(linker.link("cubin").code)


if __name__ == "__main__":
    sys.stdout.buffer.write(_assemble_here(sys.stdin.buffer.read(), sys.argv[1]))
