"""python -m ptx BUILD_DIR FILE.ptx MANIFEST: translate, compile, and write the manifest."""

import hashlib
import os
import subprocess
import sys

from .emit import Module
from .parse import Unsupported


def compile_c(build, source):
    """The C text holds no PTX names, so kernels that differ only in name share one library."""
    library = os.path.join(
        build, "kernels", hashlib.sha256(source.encode()).hexdigest()[:32] + ".so"
    )
    if not os.path.exists(library):
        with open(os.path.join(build, "kernel-cc")) as file:
            command = file.read().split("\n")
        level = "-O1" if source.count("\n") < 12000 else "-O0"
        scratch = f"{library}.{os.getpid()}"
        subprocess.run(
            [command[0], level, "-xc", "-", "-xnone", *command[1:], "-o", scratch],
            input=source.encode(),
            check=True,
        )
        os.replace(scratch, library)
    return library


def main(build, ptx, manifest):
    with open(ptx, errors="replace") as file:
        text = file.read()
    try:
        module = Module(text)
        description = module.manifest()
    except Unsupported as error:
        sys.exit(f"vgpu: unsupported PTX in {ptx}: {error}")
    library = compile_c(build, module.source())
    scratch = f"{manifest}.{os.getpid()}"
    with open(scratch, "w") as file:
        file.write(f"library {os.path.basename(library)}\n{description}")
    os.replace(scratch, manifest)


main(*sys.argv[1:])
