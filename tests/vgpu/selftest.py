"""Usage: vgpu/run python vgpu/selftest.py [NAME...]

Checks that correct programs give the right answers and that each planted fault is reported.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings

import numpy as np
from cuda.bindings import driver as cu
from numba import cuda, float32, types

warnings.simplefilter("ignore")
vgpu = ctypes.CDLL("libcuda.so.1")
vgpu.vgpuCounter.restype = ctypes.c_int64
POINTER = types.CPointer(float32)
GLOBAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
random = np.random.default_rng(0)


def ok(result):
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[1] if len(result) > 1 else None


@contextlib.contextmanager
def caught(message):
    """The block, or the synchronization after it, must raise, and vgpu must print the message."""
    with tempfile.TemporaryFile("w+") as log:
        stderr, raised = os.dup(2), False
        os.dup2(log.fileno(), 2)
        try:
            yield
            cuda.synchronize()
        except Exception:
            raised = True
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            vgpu.vgpuClearFault()
        log.seek(0)
        text = log.read()
    assert raised and message in text, f"expected {message!r}, got {text!r}"


def child(name, **env):
    return subprocess.run(
        [sys.executable, __file__, name], env={**os.environ, **env}, capture_output=True, text=True
    )


def load(ptx, name=None):
    name = name or ptx.split(".entry ")[1].split("(")[0]
    return ok(cu.cuModuleGetFunction(ok(cu.cuModuleLoadData(ptx.encode() + b"\0")), name.encode()))


def launch(function, grid, block, *args, stream=0, shared=0):
    """Every argument is passed as 8 bytes."""
    values = np.array(
        [a.device_ctypes_pointer.value if hasattr(a, "shape") else int(a) for a in args], np.uint64
    )
    pointers = values.ctypes.data + 8 * np.arange(len(args), dtype=np.uint64)
    ok(
        cu.cuLaunchKernel(
            function, grid, 1, 1, block, 1, 1, shared, stream, pointers.ctypes.data, 0
        )
    )


def assembly(body):
    """A kernel of two pointers. %in and %out point at this thread's 64 bytes of each; %t is its index."""
    return load(
        """.version 8.0\n.target sm_90\n.address_size 64
        .visible .entry k(.param .u64 a, .param .u64 b) {
        .reg .b64 %in, %out, %d; .reg .b32 %t, %r<16>; .reg .b16 %h<2>; .shared .align 16 .b8 tile[512];
        ld.param.u64 %in, [a]; ld.param.u64 %out, [b]; mov.u32 %t, %tid.x;
        mad.wide.u32 %in, %t, 64, %in; mad.wide.u32 %out, %t, 64, %out;
        """
        + body
        + "\nret; }"
    )


def run_assembly(body, rows):
    data, out = np.zeros((len(rows), 64), np.uint8), cuda.device_array((len(rows), 16), np.uint32)
    rows = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
    data[:, : rows.shape[1]] = rows
    data = cuda.to_device(data)
    launch(assembly(body), 1, len(rows), data, out)
    return out.copy_to_host()


def increment_source(x, n):
    i = cuda.grid(1)
    if i < n:
        x[i] += float32(1)


def mirror_kernel(with_barrier):
    @cuda.jit
    def mirror(x):
        tile = cuda.shared.array(64, float32)
        i = cuda.threadIdx.x
        tile[i] = x[i]
        if with_barrier:
            cuda.syncthreads()
        x[i] = tile[63 - i]

    return mirror


def zeros(n):
    return cuda.to_device(np.zeros(n, np.float32))


@contextlib.contextmanager
def capture():
    stream = ok(cu.cuStreamCreate(1))
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    try:
        yield stream
    finally:
        result = cu.cuStreamEndCapture(stream)
    capture.graph = ok(result)


# ---- Correct programs


def check_barrier():
    x = cuda.to_device(np.arange(64, dtype=np.float32))
    mirror_kernel(True)[1, 64](x)
    assert (x.copy_to_host() == np.arange(64)[::-1]).all()


def check_poison():
    assert np.isnan(cuda.device_array(9, np.float32).copy_to_host()).all()


def check_graph_copies_parameters():
    x = zeros(8)
    with capture() as stream:
        launch(increment, 1, 8, x, 5, stream=stream)
    graph = ok(cu.cuGraphInstantiate(capture.graph, 0))
    assert not x.copy_to_host().any()
    vgpu.vgpuResetCounters()
    for _ in range(3):
        ok(cu.cuGraphLaunch(graph, stream))
    ok(cu.cuStreamSynchronize(stream))
    assert x.copy_to_host().tolist() == [3] * 5 + [0] * 3
    assert [
        vgpu.vgpuCounter(n) for n in (b"graph_launches", b"kernel_launches", b"bytes_to_host")
    ] == [3, 0, 32]


def check_capture_fork_and_join():
    x, side, event = zeros(1), ok(cu.cuStreamCreate(1)), ok(cu.cuEventCreate(0))

    def record(join):
        with capture() as stream:
            ok(cu.cuEventRecord(event, stream))
            ok(cu.cuStreamWaitEvent(side, event, 0))
            launch(increment, 1, 1, x, 1, stream=side)
            if join:
                ok(cu.cuEventRecord(event, side))
                ok(cu.cuStreamWaitEvent(stream, event, 0))

    record(True)
    ok(cu.cuGraphLaunch(ok(cu.cuGraphInstantiate(capture.graph, 0)), 0))
    assert x.copy_to_host()[0] == 1
    with caught("not joined"):
        record(False)


def check_rounding():
    x = (random.standard_normal((1024, 2)) * 2.0 ** random.integers(-28, 18, (1024, 1))).astype(
        np.float32
    )
    out = run_assembly(
        """ld.v2.b32 {%r0, %r1}, [%in]; cvt.rn.f16.f32 %h0, %r0; st.b16 [%out], %h0;
        mul.rm.f32 %r2, %r0, %r1; mul.rp.f32 %r3, %r0, %r1; st.v2.b32 [%out+8], {%r2, %r3};""",
        x,
    )
    assert (out.view(np.uint16)[:, 0] == x[:, 0].astype(np.float16).view(np.uint16)).all()
    low, high, exact = *out.view(np.float32)[:, 2:4].T, x.astype(np.float64).prod(1)
    assert (
        (low <= exact) & (exact <= high) & (high <= np.nextafter(low, np.float32(np.inf)))
    ).all()


def check_dp4a():
    x = random.integers(-128, 128, (64, 2, 4), dtype=np.int8)
    out = run_assembly(
        "ld.v2.b32 {%r0, %r1}, [%in]; dp4a.s32.s32 %r2, %r0, %r1, 7; st.b32 [%out], %r2;", x
    )
    assert (out.view(np.int32)[:, 0] == x.astype(int).prod(1).sum(1) + 7).all()


def check_mma():
    """A goes through cp.async and ldmatrix, B straight into registers."""
    for shape, dtype in (
        ("m16n8k16.row.col.f32.f16.f16.f32", np.float16),
        ("m16n8k8.row.col.f32.tf32.tf32.f32", np.float32),
        ("m16n8k32.row.col.s32.s8.s8.s32", np.int8),
    ):
        a, b = (
            random.integers(-9, 9, (n, 32 // np.dtype(dtype).itemsize)).astype(dtype)
            for n in (16, 8)
        )
        a_rows = a.view(np.uint32).reshape(16, 2, 4).transpose(1, 0, 2).reshape(32, 4)
        b_fragments = b.view(np.uint32).reshape(8, 2, 4).transpose(0, 2, 1).reshape(32, 2)
        out = run_assembly(
            """mov.u32 %r10, tile; mad.lo.u32 %r10, %t, 16, %r10; mov.b32 %r11, 0;
            cp.async.cg.shared.global [%r10], [%in], 16; cp.async.wait_all; bar.sync 0;
            ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r0, %r1, %r2, %r3}, [%r10]; ld.v2.b32 {%r4, %r5}, [%in+16];
            mma.sync.aligned."""
            + shape
            + """ {%r6, %r7, %r8, %r9}, {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%r11, %r11, %r11, %r11};
            st.v4.b32 [%out], {%r6, %r7, %r8, %r9};""",
            np.hstack([a_rows, b_fragments]),
        )
        c = (
            out.view(np.int32 if dtype is np.int8 else np.float32)[:, :4]
            .reshape(8, 4, 2, 2)
            .transpose(2, 0, 1, 3)
        )
        assert (c.reshape(16, 8) == a.astype(float) @ b.astype(float).T).all(), shape


def check_mma_truncates():
    """As on Hopper: 2**24 + 3 gives 2**24 + 2, where rounding to nearest gives 2**24 + 4."""
    a = np.zeros((32, 2), np.float16)
    a[::4, 0] = 1.5
    out = run_assembly(
        """ld.b32 %r0, [%in]; mov.b32 %r1, 0; mov.b32 %r2, 0x4000; mov.b32 %r3, 0x4b800000;
        mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%r6, %r7, %r8, %r9}, {%r0, %r1, %r1, %r1},
            {%r2, %r1}, {%r3, %r3, %r3, %r3};
        st.b32 [%out], %r6;""",
        a,
    )
    assert (out.view(np.float32)[:, 0] == 2**24 + 2).all()


def check_contraction():
    """A product and a sum fuse unless one of them names its rounding."""
    for rounding, expected in (("", 2.0**-24), (".rn", 0)):
        out = run_assembly(
            f"""ld.v2.b32 {{%r0, %r1}}, [%in]; mul{rounding}.f32 %r2, %r0, %r0; sub.f32 %r3, %r2, %r1;
            st.b32 [%out], %r3;""",
            np.float32([[1 + 2.0**-12, 1 + 2.0**-11]]),
        )
        assert out.view(np.float32)[0, 0] == expected


def sgemm(a, b, c, m, n, k, lda):
    blas, handle = ctypes.CDLL("libcublas.so.13"), ctypes.c_void_p()
    one, zero = (ctypes.byref(ctypes.c_float(v)) for v in (1, 0))
    pa, pb, pc = (x.device_ctypes_pointer for x in (a, b, c))
    assert not blas.cublasCreate_v2(ctypes.byref(handle))
    assert not blas.cublasSgemm_v2(handle, 1, 0, m, n, k, one, pa, lda, pb, k, zero, pc, m)


def check_cublas():
    a, b = (random.integers(-9, 9, (n, 7)).astype(np.float32) for n in (5, 3))
    c = cuda.device_array((3, 5), np.float32)
    sgemm(cuda.to_device(a), cuda.to_device(b), c, 5, 3, 7, 7)
    assert (c.copy_to_host() == b @ a.T).all()


# ---- Planted faults


def fault_out_of_bounds():
    with caught("out of bounds: 4 bytes at offset 32 of a 32-byte allocation"):
        launch(increment, 1, 32, zeros(8), 9)


def fault_use_after_free():
    address = ok(cu.cuMemAlloc(32))
    ok(cu.cuMemFree(address))
    with caught("use after free"):
        launch(increment, 1, 1, address, 1)


def fault_host_pointer():
    with caught("host pointer"):
        launch(increment, 1, 1, np.zeros(4).ctypes.data, 1)


def fault_misaligned():
    with caught("misaligned 16-byte global read"):
        run_assembly("ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%in+4];", np.zeros((1, 1)))


def fault_shared_out_of_bounds():
    with caught("shared write: out of bounds"):
        mirror_kernel(True)[1, 65](zeros(65))


def fault_missing_barrier():
    with caught("shared memory race"):
        mirror_kernel(False)[1, 64](zeros(64))


def fault_deadlock():
    with caught("deadlock"):
        run_assembly("shr.u32 %r0, %t, 5; bar.sync %r0;", np.zeros((64, 1)))


def fault_divergent_barrier():
    with caught("divergent barrier"):
        run_assembly(
            ".reg .pred %p; setp.eq.u32 %p, %t, 0; @%p bar.sync 0;\n@!%p bar.sync 0;",
            np.zeros((32, 1)),
        )


def fault_async_copy_not_awaited():
    out = run_assembly(
        "cp.async.ca.shared.global [tile], [%in], 4; ld.shared.b32 %r0, [tile]; st.b32 [%out], %r0;",
        np.zeros((1, 1)),
    )
    assert out[0, 0] == 0xFFFFFFFF


def fault_too_many_registers():
    loads = "".join(f"ld.volatile.b32 %v{i}, [%in];" for i in range(100))
    stores = "".join(f"st.volatile.b32 [%out], %v{i};" for i in reversed(range(100)))
    with caught("registers do not fit"):
        run_assembly(".reg .b32 %v<100>;" + loads + stores, np.zeros((1024, 1)))


def fault_launch_limits():
    for message, grid, block, shared in (
        ("1024 threads", 1, 1025, 0),
        ("is empty", 0, 1, 0),
        ("opt in", 1, 1, 49153),
    ):
        with caught(message):
            launch(increment, grid, block, 0, 0, shared=shared)


def fault_static_shared():
    with caught("too much shared data"):
        assembly(
            ".shared .b8 big[49153]; st.shared.b8 [big], %h0; ld.volatile.shared.b8 %h0, [big];"
        )


def fault_calls_during_capture():
    x = zeros(1)
    for message, call in (
        ("synchronization during", lambda s: ok(cu.cuStreamSynchronize(s))),
        ("not allowed during", lambda s: ok(cu.cuMemAlloc(4))),
        ("legacy stream", lambda s: launch(increment, 1, 1, x, 1)),
    ):
        with caught(message), capture() as stream:
            call(stream)


def fault_missing_stream_sync():
    host, stream = cuda.pinned_array(4, np.float32), cuda.stream()
    zeros(4).copy_to_host(host, stream=stream)
    assert np.isnan(host).all()
    stream.synchronize()
    assert not host.any()


def fault_access_before_dependency_wait():
    x, early, config = zeros(16), cu.CUlaunchAttribute(), cu.CUlaunchConfig()
    early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX = config.gridDimY = config.gridDimZ = config.blockDimX = config.blockDimY = (
        config.blockDimZ
    ) = 1
    config.attrs, config.numAttrs = [early], 1
    arguments = (x.device_ctypes_pointer.value,) * 2, (ctypes.c_void_p,) * 2
    ok(
        cu.cuLaunchKernelEx(
            config, assembly("griddepcontrol.wait; st.b32 [%out], %t;"), arguments, 0
        )
    )
    cuda.synchronize()
    with caught("before griddepcontrol.wait"):
        ok(
            cu.cuLaunchKernelEx(
                config, assembly("st.b32 [%out], %t; griddepcontrol.wait;"), arguments, 0
            )
        )


def fault_cublas_arguments():
    with caught("requires lda"):
        sgemm(zeros(35), zeros(21), zeros(15), 5, 3, 7, 6)
    with caught("C: out of bounds"):
        sgemm(zeros(35), zeros(21), zeros(14), 5, 3, 7, 7)


def fault_unimplemented():
    with caught("cuMemAddressReserve"):
        ok(cu.cuMemAddressReserve(1 << 21, 0, 0, 0))
    with caught("instruction 'vadd.u32.u32.u32'"):
        assembly("vadd.u32.u32.u32 %r0, %r1, %r2;")


def last_writer():
    out = zeros(1)
    launch(
        assembly("mul.wide.u32 %d, %t, 64; sub.u64 %d, %out, %d; st.b32 [%d], %t;"), 1, 8, out, out
    )
    print("last writer", out.copy_to_host().view(np.uint32)[0])
    print(cu.cuMemAlloc(2 << 20)[0].name, flush=True)
    _ = ctypes.c_float.from_address(out.device_ctypes_pointer.value).value


def fault_in_child_process():
    """A global-memory race changes its result in reverse order; the memory cap; a host dereference."""
    result = child("last_writer", VGPU_REVERSE="1", VGPU_MEMORY_MB="1")
    assert "last writer 0" in result.stdout and "OUT_OF_MEMORY" in result.stdout, result
    assert (
        result.returncode == -signal.SIGSEGV and "dereferenced a device pointer" in result.stderr
    ), result


if __name__ == "__main__":
    assert "vgpu" in str(cuda.current_context().device.name), "run this through vgpu/run"
    increment = load(cuda.compile_ptx(increment_source, (POINTER, types.int64), cc=(9, 0))[0])
    failed = 0
    for test in sys.argv[1:] or [n for n in list(globals()) if n.startswith(("check_", "fault_"))]:
        try:
            globals()[test]()
            print("ok    ", test)
        except Exception:
            failed += 1
            print("FAILED", test, traceback.format_exc())
    sys.exit(bool(failed))
