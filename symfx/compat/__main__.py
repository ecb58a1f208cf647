"""python -m symfx.compat [options] (script.py | -m module) [arguments]"""

from __future__ import annotations

import argparse
import os
import runpy
import sys

from symfx.compat import install
from symfx.formats import DynamicFixed, Fixed, number_format
from symfx.formats.names import NAMES
from symfx.precision import Precision

# The formats of computing and of storing. The paper moves ranges every 100 steps, which works only
# after whole epochs of calibration.
PAPER = {
    "dfxp": (DynamicFixed(10, interval=1), DynamicFixed(12, interval=1)),
    "fixed": (Fixed(20, 14), Fixed(20, 14)),
}


def _precision(name: str | None) -> Precision | None:
    if name is None or name == "float32":
        return None
    return Precision(*PAPER[name]) if name in PAPER else Precision(number_format(name))


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m symfx.compat", description="Run a Theano program on symfx.", allow_abbrev=False
    )
    parser.add_argument("--format", choices=[*PAPER, *NAMES], metavar="NAME", help="dfxp, fp8, ...")
    parser.add_argument("--round-away", action="store_true", help="round ties as Theano 0.8 did")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    args = parser.parse_args()
    words = [*(args.module or ()), *args.script]
    if not words or not (args.module or os.path.exists(words[0])):
        parser.error(
            f"there is no file {words[0]}" if words else "give a script, or -m and a module"
        )
    precision = _precision(args.format)
    try:
        install(precision, args.round_away)
    except ValueError as error:
        parser.error(str(error))
    sys.argv = words
    try:
        if args.module:
            runpy.run_module(words[0], run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.abspath(words[0]))
            runpy.run_path(words[0], run_name="__main__")
    finally:
        if precision is not None:
            report = precision.report() if precision.sites else "--format matched no function."
            print(report, file=sys.stderr)


if __name__ == "__main__":
    main()
