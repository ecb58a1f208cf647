"""The CUDA target beside other users of a card. test_cuda.py runs these with 64 MB of memory."""

import ctypes
import gc

import numpy as np

import symfx as sx
import symfx.tensor as T

from tools.support import only_on_cuda

only_on_cuda()

from cuda.bindings import driver  # noqa: E402


def open_card():
    driver.cuInit(0)
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])[1])


def test_a_page_locked_batch_may_be_refilled_after_the_call():
    """As torch's pin_memory gives. The driver reads such memory only when the stream reaches the copy."""
    open_card()
    n = 8192
    batch = np.frombuffer(
        (ctypes.c_float * n).from_address(int(driver.cuMemAllocHost(4 * n)[1])), "float32"
    )
    x, total = T.vector("x"), sx.shared(np.zeros(n, "float32"))
    step = sx.function([x], None, [(total, total + x)], device="cuda")
    for value in 1, 2, 3:
        batch[:] = value
        step(batch)
    assert total.get_value()[0] == 6
    total.set_value(batch)
    batch[:] = -7
    assert total.get_value()[0] == 3


def test_many_shapes_need_no_more_memory_than_the_largest():
    """Each call needs about 12 MB."""
    x = T.matrix("x")
    f = sx.function([x], x[:1] + 1 + x[-1:].sum(), device="cuda")
    for rows in range(1500, 1400, -10):
        assert f(np.full((rows, 1024), 2, "float32"))[0, 0] == 2051


def test_the_threads_context_is_left_as_it_was():
    """PyTorch takes its current device from it. Here, having none stands for another library's."""
    x = T.vector("x")
    f = sx.function([x], x + 1, device="cuda")
    f([1])
    driver.cuCtxSetCurrent(0)
    f([1])
    del f
    gc.collect()
    assert int(driver.cuCtxGetCurrent()[1]) == 0


def test_the_constants_of_other_plans_are_evicted():
    """Each plan has 8 MB of its own."""
    x = T.scalar("x")
    table = np.ones(2 << 20, "float32")
    functions = [sx.function([x], (x * (table + i)).max(), device="cuda") for i in range(10)]
    for _ in range(2):
        assert [f(2) for f in functions] == list(range(2, 22, 2))
