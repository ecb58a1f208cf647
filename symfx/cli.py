"""The `symfx` command."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tqdm import tqdm

import symfx as sx
from symfx.dtypes import Array
from symfx.paper import mnist, training

SAMPLE_EPOCHS = 10


def _integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(
                f"expected an integer from {low} to {high}, not {text!r}"
            )
        return int(text)

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="symfx", description="Train networks in low precision.")
    parser.add_argument("--version", action="version", version=f"symfx {sx.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "train the maxout network of Courbariaux, Bengio and David"
    train = commands.add_parser(
        "train", help=about, description=about.capitalize(), allow_abbrev=False
    )
    train.add_argument(
        "task", type=str.lower, choices=["pi_mnist"], help="MNIST with a dense network"
    )
    train.add_argument(
        "--format",
        type=str.lower,
        choices=training.FORMATS,
        default="dfxp",
        help="fixed has 20 bits; dfxp, the default, is dynamic fixed point with 10, and 12 to store",
    )
    train.add_argument(
        "--epochs",
        type=_integer(0, 10**9),
        metavar="N",
        help=f"the schedules scale to it (default: {training.EPOCHS}, or {SAMPLE_EPOCHS} on the sample)",
    )
    train.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="folder of MNIST's IDX files (default: a bundled sample)",
    )
    train.add_argument("--device", choices=["auto", "cpu", "cuda", "numpy"], default="auto")
    train.add_argument("--seed", type=_integer(0, 2**32 - 1), default=1234, metavar="S")
    train.add_argument(
        "--json", action="store_true", help="print the result as JSON, and the rest on stderr"
    )
    return parser


def _progress(batches: Array, title: str) -> Iterable[Array]:
    return tqdm(batches, desc=title, unit="step", leave=False, disable=None)


def _train(args: argparse.Namespace) -> None:
    start, log = time.perf_counter(), sys.stderr if args.json else sys.stdout
    data = mnist.load(args.data.expanduser() if args.data else mnist.SAMPLE)
    epochs = args.epochs
    if epochs is None:
        epochs = training.EPOCHS if args.data else SAMPLE_EPOCHS
    run = training.Run(data, args.format, args.device, args.seed)
    device = run.network.train.device
    if args.data is None:
        print("No --data given: training on a small bundled sample of MNIST.", file=log)
    sizes = f"{len(data.train):,} training, {len(data.valid):,} validation and {len(data.test):,} test examples"
    print(f"{args.task} in {args.format} on {device}: {sizes}", file=log, flush=True)

    history = []
    for epoch in run.epochs(epochs, _progress):
        history.append(epoch)
        errors = f"validation error {epoch.valid_error:6.2%}  test error {epoch.test_error:6.2%}"
        print(f"epoch {epoch.number:{len(str(epochs))}}  {errors}", file=log, flush=True)
    best = min(history, key=lambda epoch: epoch.valid_error)
    seconds = round(time.perf_counter() - start, 2)
    if args.json:
        result = {
            "task": args.task,
            "format": args.format,
            "epochs": epochs,
            "seed": args.seed,
            "data": "sample" if args.data is None else str(args.data),
            "device": device,
            "best_epoch": best.number,
            "valid_error": best.valid_error,
            "test_error": best.test_error,
            "seconds": seconds,
            "state_sha256": run.network.state_sha256(),
        }
        print(json.dumps(result))
        return
    if run.network.precision is not None:
        print(f"\n{run.network.precision.report()}\n")
    print(
        f"Test error {best.test_error:.2%} at epoch {best.number}, the best by validation; {seconds:.0f} s."
    )


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        _train(args)
    except (mnist.DataError, sx.DeviceError, MemoryError) as error:
        print(f"symfx: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("symfx: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `symfx train ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
