"""Plant faults in the compiler, one by one, and see the tests catch each: mutants.py [N...]"""

import re
import sys

from tools import faults
from tools.support import python, vgpu


def run_tests(on_cuda, *names, **settings):
    """Run some tests until one fails."""
    line = ["-m", "pytest", "-qx", "-rf", "--tb=line", "-m", "not thorough", *names]
    if on_cuda:
        return python(vgpu()[1], sys.executable, *line, SYMFX_TEST_DEVICE="cuda", **settings)
    return python(*line, **settings)


def verdict(number):
    """Whether a fault is caught, and by which test or why not."""
    fault = faults.FAULTS[number]
    files = [f"tests/{name}" for name in fault.tests]
    result = run_tests(fault.on_cuda, *files, **{faults.VARIABLE: number})
    if result.returncode == 0:
        return False, "NOT CAUGHT"
    failed = re.search(r"^FAILED (.+?)(?: - .*)?$", result.stdout, re.M)
    # A wrapper that no longer fits its function fails tests too, but that proves nothing.
    if failed is None or f"{faults.__file__}:" in result.stdout:
        return False, f"NOT PLANTED\n{result.stdout}{result.stderr}"
    if run_tests(fault.on_cuda, failed[1]).returncode:
        return False, f"{failed[1]} FAILS WITHOUT IT TOO"
    return True, failed[1]


def main():
    """Try the faults with the given numbers, or all, and exit with the count of those missed."""
    missed = 0
    for number in map(int, sys.argv[1:] or range(len(faults.FAULTS))):
        is_caught, message = verdict(number)
        print(f"{number}. {faults.FAULTS[number].what}: {message}", flush=True)
        if not is_caught:
            missed += 1
    sys.exit(missed)


if __name__ == "__main__":
    main()
