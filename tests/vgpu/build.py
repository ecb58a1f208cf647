"""Builds the stand-in libraries into a cache folder named after their sources."""

import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXACT = ["-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv", "-fno-math-errno"]
SHARED = ["-shared", "-fPIC", "-fno-plt"]


def cuda_header():
    roots = [
        os.environ.get("CUDA_HOME"),
        "/usr/local/cuda",
        os.environ.get("CONDA_PREFIX"),
        sysconfig.get_path("purelib") + "/nvidia/cu13",
    ]
    for root in filter(None, roots):
        header = Path(root, "include", "cuda.h")
        if header.exists() and re.search(r"#define CUDA_VERSION 13\d\d\d", header.read_text()):
            return header
    sys.exit("vgpu: cannot find the cuda.h of CUDA 13; install numba-cuda[cu13] or set CUDA_HOME")


def cpu_flags():
    """Hardware FMA is only faster: without it the C library gives the same bits."""
    return (
        ["-mfma"]
        if platform.machine() == "x86_64" and " fma " in Path("/proc/cpuinfo").read_text()
        else []
    )


def compile_all(out):
    header, src = cuda_header(), HERE / "src"
    (out / "kernels").mkdir(exist_ok=True)
    names = re.findall(r"^\s*(CUDA_SUCCESS|CUDA_ERROR_\w+)\s*=", header.read_text(), re.M)
    (out / "error_names.h").write_text("".join(f"X({name})\n" for name in names))
    for name in ("abi.h", "kernel.h"):
        shutil.copyfile(src / name, out / name)
    for path in HERE.glob("ptx/**/*.py"):
        target = out / path.relative_to(HERE)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)
    (out / "kernel-cc").write_text(
        "\n".join(
            [
                "gcc",
                *EXACT,
                *SHARED,
                *cpu_flags(),
                "-w",
                "-pipe",
                "-nostdlib",
                "-fno-asynchronous-unwind-tables",
                "-Werror=implicit-function-declaration",
                f"-I{out}",
                str(out / "libcuda.so.1"),
                "-lm",
                "-lc",
                "-lgcc",
            ]
        )
    )
    start = f"import sys; sys.path.insert(0, {str(out)!r}); import ptx.__main__"
    command = shlex.join([os.path.realpath(sys.executable), "-IS", "-c", start, str(out)])
    (out / "translate").write_text(f'#!/bin/sh\nunset LD_PRELOAD\nexec {command} "$@"\n')
    (out / "translate").chmod(0o755)

    def library(soname, compiler, *args):
        return subprocess.Popen(
            [
                compiler,
                "-O2",
                "-Wall",
                *EXACT,
                *SHARED,
                *args,
                f"-Wl,-soname,{soname}",
                "-Wl,-Bsymbolic",
                "-o",
                out / soname,
            ]
        )

    # One translation unit compiles several times faster than one for each file.
    (out / "driver.cpp").write_text(
        "".join(f'#include "{path}"\n' for path in sorted(src.glob("*.cpp")))
    )
    jobs = [
        library(
            "libcuda.so.1",
            "g++",
            "-std=c++17",
            "-U_FORTIFY_SOURCE",
            "-fvisibility=hidden",
            *cpu_flags(),
            "-Wno-deprecated-declarations",
            f"-I{header.parent}",
            f"-I{out}",
            out / "driver.cpp",
            "-ldl",
            "-pthread",
        ),
        library("libnvJitLink.so.13", "gcc", src / "jitlink.c", "-ldl", "-pthread"),
        library(
            "libcublas.so.13", "gcc", "-O3", *cpu_flags(), src / "cublas.c", "-ldl", "-pthread"
        ),
        library("libcublasLt.so.13", "gcc", "-xc", os.devnull),
    ]  # empty: cuda.pathfinder wants it beside cuBLAS
    if any([job.wait() for job in jobs]):
        sys.exit("vgpu: the build failed")
    for link, target in (("libcuda.so", "libcuda.so.1"), ("libcublas.so", "libcublas.so.13")):
        (out / link).unlink(missing_ok=True)
        (out / link).symlink_to(target)


def build():
    """The folder that holds the libraries, built first if need be."""
    digest = hashlib.sha256(
        repr((platform.machine(), cpu_flags(), os.path.realpath(sys.executable))).encode()
    )
    for path in sorted([HERE / "build.py", *HERE.glob("src/*"), *HERE.glob("ptx/**/*.py")]):
        digest.update(path.read_bytes())
    cache = os.environ.get("VGPU_CACHE") or Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vgpu"
    )
    out = Path(cache).resolve() / digest.hexdigest()[:16]
    if not (out / "ready").exists():
        out.mkdir(parents=True, exist_ok=True)
        with open(out / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (out / "ready").exists():
                print(f"vgpu: building in {out}", file=sys.stderr)
                compile_all(out)
                (out / "ready").touch()
    return out
