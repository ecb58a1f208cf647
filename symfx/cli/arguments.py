"""The command's options, and the checks that need no data."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import symfx as sx
from symfx.data import SOURCES
from symfx.data.table import REMEDIES
from symfx.formats import ROUNDINGS
from symfx.paper.tasks import FORMATS, ODDITIES, OPTIONS, TASKS, options_of
from symfx.precision.spellings import accumulator_named, recipe_named

ALIASES = {"flp": "float32", "hflp": "float16", "fxp": "fixed"}
"""The original program's names for formats."""

BUILT_IN = [name for name, task in TASKS.items() if task.data]
"""The tasks that have a published data set."""

TABLE_OPTIONS = ("label", "separator", "header", "missing", "verbatim")
"""The options that say how to read a user's table."""

RECIPE_HELP = (
    "nvfp4, deepseek_fp8, mxfp8_rceil, fp8, fp8_delayed or a format's name; "
    "then perhaps +nearest, +unrotated or an accumulator, as in fp8+H100/128"
)

SWEEPS: dict[str, tuple[str, dict[str, Sequence[float]]]] = {
    "bits": ("bits", {"fixed": range(10, 23, 2), "dfxp": range(6, 14)}),
    "storage-bits": ("storage_bits", {"fixed": range(12, 25, 2), "dfxp": range(8, 16)}),
    "range": ("initial_range", {"fixed": range(0, 9), "dfxp": range(-3, 14, 2)}),
    "max-overflow": ("max_overflow", {"dfxp": (0.0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)}),
}
"""For each choice of --vary: the setting, and its usual values in each format."""


def _number(
    kind: type[int] | type[float], low: float, high: float = math.inf
) -> Callable[[str], float]:
    """A parser of finite numbers from `low` to `high`."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
            if low <= value <= high and math.isfinite(value):
                return value
        except (ValueError, OverflowError):
            pass
        limits = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
        what = "an integer" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"expected {what} {limits}, not {text!r}")

    return parse


def _format(text: str) -> str:
    """Parse the name of a format, in any case, or the original program's name for it."""
    name = ALIASES.get(text.lower(), text.lower())
    if name not in OPTIONS:
        raise argparse.ArgumentTypeError(f"{text!r} is no format; choose from {', '.join(OPTIONS)}")
    return name


def _choice(*choices: str) -> Callable[[str], str]:
    """A parser that takes only these words."""

    def parse(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(choices)}, not {text!r}")
        return text

    return parse


def _accumulator(text: str) -> str:
    """Check the name of an accumulator. It stays text, so that settings can be saved as JSON."""
    try:
        accumulator_named(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(
            f"expected bits, a card or a float's name: {error}"
        ) from None
    return text


def _recipe(text: str) -> str:
    """Check the spelling of a recipe, which stays text too."""
    try:
        recipe_named(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    name, plus, changes = text.partition("+")
    return name.lower() + plus + changes


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"the home folder in {text!r} does not exist") from None


def _separator(text: str) -> str:
    """Parse a table's separator. Those that are hard to type have names."""
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(separator) != 1 or separator in '"\r\n':
        raise argparse.ArgumentTypeError(f"expected one character, tab or space, not {text!r}")
    return separator


def _header(text: str) -> bool | int:
    """Parse whether a table has a header, or on which line."""
    if text in ("yes", "no"):
        return text == "yes"
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected yes, no or the number of a line, not {text!r}")
    return int(text)


class Setting(NamedTuple):
    """An option of the command that sets a field of `Settings`."""

    parse: Callable[[str], float | str]
    """Checks the option's text, and returns its value."""

    help: str
    """What --help says of it."""

    metavar: str = "N"
    """What --help calls its value."""


SETTINGS = {
    "epochs": Setting(_number(int, 0, 10**6), "the schedules scale to it (default: the paper's)"),
    "seed": Setting(_number(int, 0, 2**32 - 1), "of weights, masks and order (default: 1234)"),
    "batch": Setting(_number(int, 1), "examples in a step (default: the paper's)"),
    "rate": Setting(_number(float, 1e-30, 1e30), "the first learning rate (default: the paper's)"),
    "bits": Setting(_number(int, 2, 32), "width with the sign (default: 10 in dfxp, 20 in fixed)"),
    "storage_bits": Setting(_number(int, 2, 32), "of stored parameters (default: 2 more in dfxp)"),
    "initial_range": Setting(
        _number(int, -64, 64), "values lie below 2 to this power (default: 5)"
    ),
    "interval": Setting(_number(int, 1, 10**9), "steps between range updates (default: 100)"),
    "max_overflow": Setting(_number(float, 0, 1), "share that may overflow (default: 0.0001)"),
    "calibration_epochs": Setting(_number(int, 0, 10**6), "to find the first ranges (default: 2)"),
    "rounding": Setting(_choice(*ROUNDINGS), ", ".join(ROUNDINGS), "HOW"),
    "placement": Setting(_choice("values", "operands"), "round values, or only operands", "WHAT"),
    "accumulator": Setting(_accumulator, "20 or 20,wrap; a float's name; H100 or H100/128", "KIND"),
}
"""The options that take a value, by the field of `Settings` that each one sets."""

POSITIONAL = (
    "initial_range",
    "bits",
    "storage_bits",
    "interval",
    "max_overflow",
    "calibration_epochs",
)
"""The settings that follow the format in the original program's form."""

SWITCHES = {
    "quantize_inputs": "round the data too, so that the first layer multiplies integers",
    "exact": "the same bits on any processor, threads, ranks or GPU; it implies --quantize-inputs",
}
"""The help for the options that take no value, by the field that each one turns on."""


def _flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _add_run_options(parser: argparse.ArgumentParser, out: str) -> None:
    """Add the options of every command that trains. `out` is the help for --out."""
    parser.add_argument(
        "task", help=f"{', '.join(BUILT_IN)}, gpt, or your own FILE.csv or FILE.npz"
    )
    add = parser.add_argument_group("data and results").add_argument
    add("--data", type=_path, metavar="PATH", help="a folder, an archive or a file; gpt's text")
    add("--label", metavar="NAME", help="the column or array of a table that holds the classes")
    add(
        "--separator", type=_separator, metavar="MARK", help="of a table: a character, tab or space"
    )
    add("--header", type=_header, metavar="WHERE", help="of a table: yes, no or its line's number")
    add("--missing", choices=REMEDIES, help="drop a table's rows with holes, or fill in the mean")
    add(
        "--verbatim",
        action="store_const",
        const=True,
        help="keep apart the classes of a table that are spelt differently, as Bb and bb are",
    )
    add(
        "--data-memory",
        type=_number(float, 0, 1e12),
        metavar="MB",
        help="stream a data set that is larger (default: half of a GPU's free memory)",
    )
    add("--device", choices=["auto", "cpu", "cuda", "numpy"], default="auto")
    add("--out", type=_path, metavar="DIR", help=out)
    add("--json", action="store_true", help="print the result as JSON, and the rest on stderr")
    add = parser.add_argument_group("training").add_argument
    for name, setting in SETTINGS.items():
        add(_flag(name), type=setting.parse, metavar=setting.metavar, help=setting.help)
    for name, text in SWITCHES.items():
        add(_flag(name), action="store_const", const=True, help=text)
    add(
        "--without",
        action="extend",
        nargs="+",
        choices=[*ODDITIES, "all"],
        metavar="ODDITY",
        help="leave out oddities of the original program, or all. "
        + "; ".join(f"{name}: {text}" for name, text in ODDITIES.items()),
    )


def _add_trial_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of a command that trains several times."""
    out = "the folder of results, from which it resumes (default: symfx-results/TASK)"
    _add_run_options(parser, out)
    add = parser.add_argument_group("workers").add_mutually_exclusive_group().add_argument
    add(
        "--workers",
        type=_number(int, 1, 4096),
        metavar="N",
        help="local processes (default: one for each core; or for each GPU; 1 is this one)",
    )
    add("--cluster", metavar="ADDRESS", help="of a Dask scheduler, as in tcp://HOST:8786")


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The parser of the whole command line, and that of each command."""
    parser = argparse.ArgumentParser(prog="symfx", description="Train networks in low precision.")
    parser.add_argument("--version", action="version", version=f"symfx {sx.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        description = f"{about[0].upper()}{about[1:]}."
        return commands.add_parser(name, help=about, description=description, allow_abbrev=False)

    train = command("train", "train a maxout network of Courbariaux, Bengio and David, or a GPT")
    _add_run_options(train, "write the metrics, the plots and graph.html here")
    train.add_argument(
        "original",
        nargs="*",
        default=[],
        metavar="FORMAT ...",
        help="the original program's form, whose widths leave out the sign: "
        "FLP, HFLP, FXP 5 19 19 or DFXP 5 9 11 100 0.0001 2",
    )
    train.add_argument("--format", type=_format, help=f"{', '.join(OPTIONS)} (default: dfxp)")
    train.add_argument("--recipe", type=_recipe, metavar="NAME", help=RECIPE_HELP)
    train.add_argument("--report", action="store_true", help="print the table of all the sites")
    train.add_argument(
        "--checkpoint",
        type=_path,
        metavar="FILE",
        help="save after every epoch and at Ctrl-C, and resume if FILE exists",
    )

    _add_trial_options(command("reproduce", "train in the four formats, and print the table"))

    compare = command("compare", "train under several recipes beside float32, and tabulate them")
    _add_trial_options(compare)
    compare.add_argument(
        "--recipes", type=_recipe, nargs="+", required=True, metavar="NAME", help=RECIPE_HELP
    )
    compare.add_argument(
        "--seeds",
        type=_number(int, 1, 1000),
        default=1,
        metavar="N",
        help="runs of each, from --seed on (default: 1)",
    )

    sweep = command("sweep", "plot the error against a width or the range")
    _add_trial_options(sweep)
    sweep.add_argument("--vary", choices=SWEEPS, default="bits", help="default: bits")
    sweep.add_argument("--values", nargs="+", metavar="N", help="default: around the paper's")
    sweep.add_argument(
        "--format",
        type=_format,
        nargs="+",
        help="fixed, dfxp or both (default: fixed for the range, and otherwise dfxp)",
    )

    search = command("search", "find the narrowest widths that train as well as float32")
    _add_trial_options(search)
    search.add_argument("--format", choices=["dfxp", "fixed"], default="dfxp", help="default: dfxp")
    search.add_argument(
        "--tolerance",
        type=_number(float, 0, 1),
        default=0.003,
        metavar="N",
        help="on the validation error, as a fraction (default: 0.003)",
    )
    search.add_argument(
        "--trials",
        type=_number(int, 1, 10**6),
        default=40,
        metavar="N",
        help="at most (default: 40)",
    )

    data = command("data", "download a data set, and check it")
    data.add_argument("name", type=lambda text: text.lower().removeprefix("pi_"), choices=SOURCES)
    data.add_argument("--to", type=_path, metavar="DIR", help="default: where train looks for it")
    data.add_argument("--mirror", metavar="URL", help="a folder that holds the published files")

    add = command("selftest", "check a device against NumPy, and time it").add_argument
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--json", action="store_true", help="print the report as JSON, and the rest on stderr")
    return parser, commands.choices


def _read_original(args: argparse.Namespace) -> None:
    """Turn the original program's form, such as `FXP 5 19 19`, into the options that it means."""
    name, *numbers = args.original
    format = _format(name)
    count = len(set(POSITIONAL).intersection(OPTIONS[format]))
    if len(numbers) not in (0, min(3, count), count):
        wanted = ", ".join(setting.replace("_", " ") for setting in POSITIONAL[:count])
        raise argparse.ArgumentTypeError(f"{name} takes {count} numbers: {wanted or 'none'}")
    values: dict[str, float | str] = {"format": format}
    for setting, text in zip(POSITIONAL, numbers, strict=False):
        if setting.endswith("bits"):  # The original's widths leave out the sign.
            values[setting] = _number(int, 1, 31)(text) + 1
        else:
            values[setting] = SETTINGS[setting].parse(text)
    for setting, value in values.items():
        if getattr(args, setting) not in (None, value):
            raise argparse.ArgumentTypeError(
                f"{_flag(setting)} contradicts {' '.join(args.original)}"
            )
        setattr(args, setting, value)


def _read_sweep(args: argparse.Namespace) -> None:
    """Set `setting` to what varies, and `lines` to the values that it takes in each format."""
    args.setting, usual = SWEEPS[args.vary]
    if getattr(args, args.setting) is not None:
        raise argparse.ArgumentTypeError(f"{_flag(args.setting)} is what varies: use --values")
    texts = ",".join(args.values or ()).split(",")
    values = sorted({SETTINGS[args.setting].parse(text) for text in texts if text})
    default_format = "fixed" if args.vary == "range" else "dfxp"
    args.lines = {}
    for format in args.format or [default_format]:
        if format not in usual:
            raise argparse.ArgumentTypeError(f"{format} has no {args.vary} to vary")
        args.lines[format] = values or list(usual[format])


def _check_for_text(args: argparse.Namespace) -> None:
    """Refuse what only the tasks that classify have."""
    if args.command not in ("train", "compare"):
        raise argparse.ArgumentTypeError(f"gpt has train and compare, but no {args.command}")
    if args.without or args.data_memory is not None:
        raise argparse.ArgumentTypeError("--without and --data-memory are not for gpt")
    if args.command == "train" and (args.original or args.format not in (None, "float32")):
        raise argparse.ArgumentTypeError("gpt takes --recipe, which may be a format's name")


def _read_task(args: argparse.Namespace) -> None:
    """Set `task` to a key of `TASKS`, and `table` to the path of the user's table or to None.

    `reading` gets the options of `load_table` that were given.
    """
    given = {name: getattr(args, name) for name in TABLE_OPTIONS}
    args.reading = {name: value for name, value in given.items() if value is not None}
    args.table = None
    if args.task.lower() in (*BUILT_IN, "gpt"):
        args.task = args.task.lower()
        if args.task == "gpt":
            _check_for_text(args)
        for name in args.reading:
            raise argparse.ArgumentTypeError(f"--{name} is for your own table, not for {args.task}")
    elif not (_path(args.task).suffix or _path(args.task).is_file()):
        raise argparse.ArgumentTypeError(
            f"{args.task!r} is no task; choose from {', '.join(BUILT_IN)}, gpt, or give a .csv or .npz file"
        )
    elif args.data or args.without:
        raise argparse.ArgumentTypeError("--data and --without are for the paper's tasks")
    else:
        args.table = _path(args.task)
        args.task = "table"


def _read_formats(args: argparse.Namespace) -> Sequence[str]:
    """Complete the options that only one command has, and return the formats that it trains in."""
    if args.command == "train" and args.recipe and (args.format or args.original):
        raise argparse.ArgumentTypeError("--recipe and a format contradict each other")
    if args.command == "compare" or args.task == "gpt" or getattr(args, "recipe", None):
        return ["recipe"]
    if args.command == "train":
        if args.original:
            _read_original(args)
        args.format = args.format or "dfxp"
        return [args.format]
    if args.command == "sweep":
        _read_sweep(args)
        return list(args.lines)
    if args.command == "search":
        if args.storage_bits is not None:
            raise argparse.ArgumentTypeError("a search finds --storage-bits; --bits is its widest")
        if args.epochs == 0:
            raise argparse.ArgumentTypeError("a search needs --epochs of at least 1")
        return [args.format]
    return FORMATS


def _read_settings(args: argparse.Namespace, formats: Sequence[str]) -> None:
    """Set `chosen` to the settings that were given. Each must mean something in one of `formats`."""
    if args.exact and args.accumulator:
        raise argparse.ArgumentTypeError("--exact and --accumulator contradict each other")
    if args.placement == "operands" and args.storage_bits is not None:
        raise argparse.ArgumentTypeError("--placement operands stores floats, not --storage-bits")
    given = {name: getattr(args, name) for name in (*SETTINGS, *SWITCHES)}
    args.chosen = {name: value for name, value in given.items() if value is not None}
    for name in OPTIONS["dfxp"]:
        if name in args.chosen and not any(name in options_of(format) for format in formats):
            where = "a recipe, whose changes follow a +" if "recipe" in formats else formats[0]
            raise argparse.ArgumentTypeError(f"{_flag(name)} has no meaning in {where}")
    if args.without:
        args.chosen["without"] = list(ODDITIES) if "all" in args.without else args.without


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse and check a command line. A bad one prints the usage and exits."""
    parser, commands = _parsers()
    args = parser.parse_args(argv)
    try:
        if args.command not in ("data", "selftest"):
            _read_task(args)
            formats = _read_formats(args)
            _read_settings(args, formats)
    except argparse.ArgumentTypeError as error:
        commands[args.command].error(str(error))
    return args
