"""One function for each command."""

from __future__ import annotations

import argparse
import functools
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import symfx as sx
from symfx.cli.session import Session
from symfx.cli.trials import executor_for, run_all, session_for, validation_error, with_session
from symfx.data import download
from symfx.paper import results
from symfx.paper.tasks import FORMATS, TASKS
from symfx.precision.health import health_of
from symfx.precision.report import about_nonfinite
from symfx.selftest import run as run_selftest
from symfx.util import files

RESULTS = Path("symfx-results")
"""The folder under which results go unless --out gives another."""


def train(args: argparse.Namespace) -> None:
    """Train one network, and say in a few lines how it went."""
    session = session_for(args)
    if isinstance(session, Session) and not args.recipe:
        settings = session.settings(args.format)
    else:
        settings = session.with_recipe(args.recipe or "float32")
    run, result = session.train(settings, args.checkpoint, args.out, with_viewer=True)
    if run.precision is not None and args.report:
        session.say(f"\n{run.precision.report()}")
    steps, seconds = session.pace
    lines = [
        f"\nTrained {session.name} in {settings.describe()}.",
        f"{session.outcome(result).capitalize()} at epoch {result['best_epoch']}, the best by validation.",
        f"{steps:,} steps took {seconds:.1f} s on {run.device}, with compiling and evaluating.",
        *(_concerns(run.precision) if run.precision else ()),
        f"The page of this run is {args.out / 'graph.html'}."
        if args.out
        else "For a page and plots of a run, add --out DIR.",
    ]
    session.conclude(result, "\n".join(lines))


def _concerns(precision: sx.Precision) -> Iterator[str]:
    """A line for each thing that needs attention. A few overflows are none: they are how ranges move."""
    if first := precision.first_nonfinite:
        yield about_nonfinite(*first)
    sites = precision.sites.values()
    if lost := [site.name for site in sites if site.steps and not site.peak]:
        yield f"Every value rounds to zero at {_first_of(lost)}; --report lists the sites."
    for trouble in ("overflow", "underflow"):
        if names := [x.name for x in sites if health_of(x, x.samples).now == trouble]:
            yield f"The last sample shows much {trouble} at {_first_of(names)}."


def _first_of(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if names[1:] else names[0]


def compare(args: argparse.Namespace) -> None:
    """Train in float32 and under each recipe, with each seed, and write a table and a plot."""
    session = session_for(args)
    out = args.out or RESULTS / session.name
    names = list(dict.fromkeys(["float32", *args.recipes]))
    first = session.with_recipe("float32").seed
    seeds = [(first + i) % 2**32 for i in range(args.seeds)]
    trials = run_all(session, [session.with_recipe(n, seed=s) for s in seeds for n in names], out)
    by_recipe = {name: trials[i :: len(names)] for i, name in enumerate(names)}
    table = results.write_recipes(out / "recipes", session.name, session.measure, by_recipe)
    session.conclude({"trials": trials}, f"\n{table}\n\nThe table and the plots are in {out}.")


def reproduce(args: argparse.Namespace) -> None:
    """Train in each of the paper's four formats, and write the table and a plot of them."""
    session = Session(args)
    out = args.out or RESULTS / session.name
    trials = run_all(session, [session.settings(format) for format in FORMATS], out)
    table = results.formats_table(trials)
    files.write_text(out / "table.md", table + "\n")
    results.write_comparison(out / "formats.png", session.name, trials)
    session.conclude({"trials": trials}, f"\n{table}\n\nThe table and the plots are in {out}.")


def sweep(args: argparse.Namespace) -> None:
    """Train with each value of one setting and in float32, and write a table and a plot."""
    session = Session(args)
    out = args.out or RESULTS / session.name
    varied = [
        session.settings(format, **{args.setting: value})
        for format, values in args.lines.items()
        for value in values
    ]
    baseline, *trials = run_all(session, [session.settings("float32"), *varied], out)
    table = results.write_sweep(
        out / f"sweep-{args.vary}", session.name, args.setting, baseline, trials
    )
    result = {"vary": args.setting, "baseline": baseline, "trials": trials}
    session.conclude(result, f"\n{table}\n\nThe table and the plots are in {out}.")


def search(args: argparse.Namespace) -> None:
    """Search for the narrowest widths, and confirm the best on another seed."""
    session = Session(args)
    usual_widest = 16 if args.format == "dfxp" else 24
    settings = session.settings(args.format, bits=args.bits or usual_widest)
    out = args.out or RESULTS / session.name
    out.mkdir(parents=True, exist_ok=True)
    stem = out / f"search-{results.trial_name(settings, session.data)}"
    executor = executor_for(args, args.trials)
    found = sx.search_widths(
        with_session(validation_error, session, executor, settings),
        args.tolerance,
        settings.number_format,
        widest=settings.bits,
        trials=args.trials,
        path=stem.with_suffix(".json"),
        on_trial=lambda trial: session.say(f"validation {trial.error:7.2%}  {trial}"),
        executor=executor,
        **settings.options,
    )
    found.plot(stem.with_suffix(".png"))
    files.write_text(stem.with_suffix(".md"), found.table() + "\n")
    session.say(f"\n{found.table()}\n\nThe table and the plot are in {out}.")
    result: dict[str, Any] = {"baseline": found.baseline, "best": None}
    best = found.best
    if best is None:
        session.conclude(result, "No widths were within the tolerance.")
        return

    session.say("Confirming the best on another seed.")
    other = replace(settings, seed=(settings.seed + 1) % 2**32)
    precision = found.precision(best.widths, seed=other.seed)
    float32_error = session.best_epoch(other, None)["test_error"]
    error = session.best_epoch(other, precision)["test_error"]
    at_10_bits, _ = found.costs(dict.fromkeys(best.widths, 10))
    share = best.bit_operations / at_10_bits
    result |= {"best": best._asdict(), "share_of_10_bits": share, "seed": other.seed}
    session.conclude(
        result | {"test_error": error, "float32_test_error": float32_error},
        f"{best}: {share:.0%} of the bit-operations of 10 bits.\n"
        f"With seed {other.seed}, the test error is {error:.2%}; in float32, {float32_error:.2%}.",
    )


def data(args: argparse.Namespace) -> None:
    """Download a data set, and say how to train on it."""
    folder = download(args.name, args.to, args.mirror)
    known = any(task.data == args.name for task in TASKS.values())
    option = "" if known and args.to is None else f" --data {folder}"
    print(f"{args.name} is in {folder}, and its checksums are right.")
    print(f"To train on it: symfx train {args.name if known else 'mnist'}{option}")


def selftest(args: argparse.Namespace) -> None:
    """Check a device against NumPy, and time it."""
    say = functools.partial(print, file=sys.stderr if args.json else sys.stdout, flush=True)
    report = run_selftest(args.device, say)
    if args.json:
        print(json.dumps(report, indent=2))
    if not report["passed"]:
        raise sx.DeviceError(report["error"])
    say(f"\nEverything passed, in {report['seconds']:.0f} s.")
