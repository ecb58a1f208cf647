"""The CUDA target beside other libraries: their contexts, their pinned memory and their tensors."""

import ctypes
import gc
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.support import only_on_cuda, whole_numbers

only_on_cuda()

from cuda.bindings import driver  # noqa: E402
from cuda.core.utils import StridedMemoryView  # noqa: E402

from symfx.codegen.cuda.device import Device, api, get_device  # noqa: E402


class Foreign:
    """Another library's tensor: a view of `values`, which are copied to memory of its own."""

    def __init__(self, values, view=lambda x: x):
        with get_device():
            self.start = int(api("cuMemAlloc", values.nbytes))
            api("cuMemcpyHtoD", self.start, values.ctypes.data, values.nbytes)
            api("cuCtxSynchronize")
        self.values = view(values)
        self.__cuda_array_interface__ = {
            "shape": self.values.shape,
            "strides": self.values.strides,
            "typestr": values.dtype.str,
            "data": (self.start + self.values.ctypes.data - values.ctypes.data, False),
            "version": 3,
        }

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, **options):
        return StridedMemoryView.from_cuda_array_interface(self, -1).__dlpack__(**options)

    def clear(self):
        with get_device():
            api("cuMemsetD8", self.start, 0, self.values.nbytes)
            api("cuCtxSynchronize")


def seen_by_another(tensor):
    """Take a tensor by DLPack, and return a function that reads its memory on the default stream."""
    with get_device():
        view = StridedMemoryView.from_dlpack(tensor, 1)

    def read():
        array = np.empty(view.shape, view.dtype)
        with get_device():
            api("cuMemcpyDtoH", array.ctypes.data, view.ptr, array.nbytes)
        return array

    return read


def copies(monkeypatch):
    """A list that gains the name of each copy from now on."""
    made = []
    for name in ("upload", "download", "copy"):
        real = getattr(Device, name)

        def spy(*args, name=name, real=real):
            made.append(name)
            return real(*args)

        monkeypatch.setattr(Device, name, spy)
    return made


def test_a_tensor_on_the_device_is_read_where_it_lies(target, monkeypatch):
    x, total = T.matrix("x"), sx.shared(np.zeros((4, 8), "float32"))
    f = sx.function([x], [], {total: total + x}, device=target)
    tensor = Foreign(whole_numbers(4, 8))
    f(tensor)
    made = copies(monkeypatch)
    f(tensor)
    assert made == []
    tensor.clear()  # The call is over, so this changes nothing.
    assert_array_equal(total.get_value(), 2 * tensor.values)


@pytest.mark.parametrize("rows", [6, 600])
def test_tensors_of_any_layout_and_arrays_may_take_turns(rows, target, monkeypatch):
    monkeypatch.setattr("symfx.codegen.cuda.blas.LARGE", 100)
    x, i, W = T.matrix("x"), T.lvector("i"), whole_numbers(8, 8)
    f = sx.function([x, i], [x @ W, x[i]], device=target)
    values = whole_numbers(rows, 8)
    tensors = [
        Foreign(values),
        Foreign(values + 1),
        Foreign(whole_numbers(rows * 8 + 1), lambda v: v[1:].reshape(rows, 8)),
        Foreign(whole_numbers(8, rows), lambda v: v.T),
        Foreign(whole_numbers(rows, 16), lambda v: v[::-1, ::2]),
        Foreign(values.astype("int16")),
    ]
    for tensor in tensors:
        for argument in (tensor, tensor.values):
            product, picked = f(argument, Foreign(np.array([5, 0])))
            assert_array_equal(product, tensor.values @ W)
            assert_array_equal(picked, tensor.values[[5, 0]])
    f.check(tensors[0], [1, 2])
    with pytest.raises(IndexError, match="out of bounds"):
        f(tensors[0], Foreign(np.array([rows, 0])))
    with pytest.raises(TypeError, match=r"argument 0 \(x\) must be .* but has shape \(3,\)"):
        f(Foreign(whole_numbers(3)), [0, 1])


def test_outputs_may_stay_on_the_device(target):
    x, values = T.vector("x"), whole_numbers(50)
    f = sx.function([x], [x * 2, x.sum() > 0], device=target, outputs_on_device=True)
    doubled, is_positive = f(values)
    read = seen_by_another(doubled)
    again, _ = pickle.loads(pickle.dumps(f))(doubled)
    del doubled
    gc.collect()
    f(values + 1)
    assert_array_equal(read(), 2 * values)
    assert_array_equal(seen_by_another(again)(), 4 * values)
    assert np.asarray(is_positive) == (values.sum() > 0)


def test_a_shared_variable_shows_each_update_to_another_library(target):
    x, values = T.vector("x"), whole_numbers(5000)
    state = sx.shared(values)
    f = sx.function([x], [], {state: state + x[::-1]}, device=target)
    f(values * 0)
    read = seen_by_another(state)
    f(values)
    assert_array_equal(read(), values + values[::-1])
    state.set_value(values)
    assert_array_equal(read(), values)
    f(StridedMemoryView.from_dlpack(state, 1))  # As an argument, it keeps its old value.
    assert_array_equal(read(), values + values[::-1])


def test_small_page_locked_values_may_be_refilled_too(target):
    with get_device():
        memory = (ctypes.c_float * 4).from_address(int(api("cuMemAllocHost", 16)))
    batch, x, total = np.frombuffer(memory, "float32"), T.vector("x"), sx.shared(np.zeros(4))
    f = sx.function([x], [], {total: total + x}, device=target)
    for value in (1, 2, 3):
        batch[:] = value
        f(batch)
    assert_array_equal(total.get_value(), [6] * 4)


def test_every_entry_leaves_the_context_as_it_was(target):
    def current():
        return int(driver.cuCtxGetCurrent()[1])

    get_device()
    api("cuCtxSetCurrent", 0)
    x, state = T.lvector("x"), sx.shared(np.zeros(3))
    f = sx.function([x], state[x * 2], {state: state + 1}, device=target)
    for use in (f, f.kernels, f.check, f.source, lambda _: state.set_value(state.get_value())):
        use([1])
        assert current() == 0
    with pytest.raises(IndexError):
        f([2])
    assert current() == 0


def test_queued_calls_of_several_plans_share_the_arena(target):
    x, total = T.vector("x"), sx.shared(np.float32(0))
    f = sx.function([x], [], {total: total + (x - x.max()).sum()}, device=target)
    expected = 0
    for length in (9000, 5000, 5000, 9000, 20_000, 7, 9000, 9000):
        values = whole_numbers(length) + expected % 3
        f(values)
        expected += (values - values.max()).sum()
    assert total.get_value() == expected
