"""The faults of mutants.py still fit the compiler."""

from tools.faults import FAULTS
from tools.support import ROOT


def test_every_fault_has_its_functions_and_its_tests(monkeypatch):
    for fault in FAULTS:
        fault.plant(monkeypatch)
        assert all((ROOT / "tests" / name).is_file() for name in fault.tests), fault.what
