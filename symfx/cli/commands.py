"""One function for each command."""

from __future__ import annotations

import argparse
from pathlib import Path

from symfx import files
from symfx.cli.session import Session
from symfx.data import download
from symfx.paper import results
from symfx.paper.tasks import FORMATS, TASKS

RESULTS = Path("symfx-results")


def train(args: argparse.Namespace) -> None:
    session = Session(args)
    run, result = session.train(session.settings(args.format), args.checkpoint, args.out)
    if run.network.precision is not None and not args.json:
        session.say(f"\n{run.network.precision.report()}\n")
    session.conclude(
        result,
        "Test error {test_error:.2%} at epoch {best_epoch}, the best by validation; "
        "{seconds:.0f} s.".format(**result),
    )


def reproduce(args: argparse.Namespace) -> None:
    session = Session(args)
    out = args.out or RESULTS / session.name
    trials = [session.trial(session.settings(format), out) for format in FORMATS]
    table = results.formats_table(trials)
    files.write_text(out / "table.md", table + "\n")
    results.write_comparison(out / "formats.png", session.name, trials)
    session.conclude({"trials": trials}, f"\n{table}\n\nThe table and the plots are in {out}.")


def sweep(args: argparse.Namespace) -> None:
    session = Session(args)
    out = args.out or RESULTS / session.name
    baseline = session.trial(session.settings("float32"), out)
    trials = [
        session.trial(session.settings(format, **{args.setting: value}), out)
        for format, values in args.lines.items()
        for value in values
    ]
    table = results.write_sweep(
        out / f"sweep-{args.vary}", session.name, args.setting, baseline, trials
    )
    result = {"vary": args.setting, "baseline": baseline, "trials": trials}
    session.conclude(result, f"\n{table}\n\nThe table and the plots are in {out}.")


def data(args: argparse.Namespace) -> None:
    folder = download(args.name, args.to, args.mirror)
    known = any(task.data == args.name for task in TASKS.values())
    option = "" if known and args.to is None else f" --data {folder}"
    print(f"{args.name} is in {folder}, and its checksums are right.")
    print(f"To train on it: symfx train {args.name if known else 'mnist'}{option}")
