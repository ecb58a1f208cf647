"""Run a Theano program on symfx.

python -m symfx.compat [options] (script.py | -m module) [arguments]
"""

from __future__ import annotations

import argparse
import os
import runpy
import sys

from symfx.compat import install, python2
from symfx.formats import DynamicFixed, Fixed, number_format
from symfx.formats.names import NAMES
from symfx.precision import Precision
from symfx.precision.spellings import recipe_named

# Each entry has the format of computing, and that of storing. Ranges move after every step here.
# The paper moves them every 100 steps, which works only after whole epochs of calibration.
PAPER = {
    "dfxp": (DynamicFixed(10, interval=1), DynamicFixed(12, interval=1)),
    "fixed": (Fixed(20, 14), Fixed(20, 14)),
}


def _precision(name: str | None) -> Precision | None:
    """The precision that `--format` asks for."""
    if name is None or name == "float32":
        return None
    if name in PAPER:
        return Precision(*PAPER[name])
    return Precision(number_format(name))


def main() -> None:
    """Install Theano's names, run the program, and print the report of its precision, if any."""
    parser = argparse.ArgumentParser(
        "python -m symfx.compat", description="Run a Theano program on symfx.", allow_abbrev=False
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--format", choices=[*PAPER, *NAMES], metavar="NAME", help="dfxp, fp8, ...")
    add("--recipe", metavar="NAME", help="nvfp4, deepseek_fp8, fp8+H100/128, ...")
    parser.add_argument("--round-away", action="store_true", help="round ties as Theano 0.8 did")
    parser.add_argument("--python2", action="store_true", help="the program is in Python 2")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    args = parser.parse_args()
    command = [*(args.module or ()), *args.script]
    if not command:
        parser.error("give a script, or -m and a module")
    program = command[0]
    if not args.module and not os.path.exists(program):
        parser.error(f"there is no file {program}")

    if not args.module:
        sys.path[0] = os.path.dirname(os.path.abspath(program))
    try:
        precision = Precision(recipe_named(args.recipe)) if args.recipe else _precision(args.format)
        install(precision, args.round_away)
        if args.python2:
            python2.use_python2(sys.path[0])
    except (ImportError, ValueError) as error:
        parser.error(str(error))

    sys.argv = command
    try:
        if args.module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        elif args.python2:
            python2.run_script(program)
        else:
            runpy.run_path(program, run_name="__main__")
    except (SyntaxError, NameError, ModuleNotFoundError) as error:
        if not args.python2 and python2.is_sign_of_python2(error):
            error.add_note(
                "If this program is in Python 2, run it with python -m symfx.compat --python2"
            )
        raise
    finally:
        if precision is not None:
            flag = "--recipe" if args.recipe else "--format"
            report = precision.report() if precision.sites else f"{flag} matched no function."
            print(report, file=sys.stderr)


if __name__ == "__main__":
    main()
