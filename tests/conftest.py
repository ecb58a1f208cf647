"""Tests that take `device` run on the CPU and with NumPy, or on SYMFX_TEST_DEVICE if it is set."""

import os

import pytest

import symfx as sx

from tools.faults import plant_chosen_fault

sx.config.verify_kernels = True
plant_chosen_fault()

CHOSEN = os.environ.get("SYMFX_TEST_DEVICE")


@pytest.fixture(autouse=True)
def no_downloaded_data(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SYMFX_DATA_DIR", str(tmp_path_factory.getbasetemp() / "no data"))


@pytest.fixture(params=[CHOSEN] if CHOSEN else ["cpu", "numpy"])
def device(request):
    return request.param


@pytest.fixture(params=[CHOSEN or "cpu"])
def target(request):
    """A device that compiles."""
    return request.param


def pytest_collection_modifyitems(items):
    """Start the long tests first. With a chosen device, leave out those that it would not change."""
    items.sort(key=lambda item: item.path.name != "test_cuda.py")
    if CHOSEN:
        items[:] = [
            item
            for item in items
            if {"device", "target"} & set(item.fixturenames) or item.path.parent.name == "cases"
        ]
