"""What FP8 costs: rounding against ml_dtypes, and a training step against symfx's own float32."""

import statistics
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import symfx as sx
import symfx.tensor as T

sys.path.insert(0, str(Path(__file__).parent / "peers"))
import symfx_step  # noqa: E402
import workloads  # noqa: E402

E4M3, E5M2 = sx.float_format("float8_e4m3fn"), sx.float_format("float8_e5m2")
PRECISIONS = {
    "float32": None,
    "FP8 values: E4M3, and E5M2 gradients": sx.Precision(E4M3, inputs=E4M3, gradients=E5M2),
    "FP8 operands, scaled by tensor": sx.Precision(
        sx.Scaled(E4M3), inputs=sx.Scaled(E4M3), gradients=sx.Scaled(E5M2)
    ),
    "MXFP8 operands": sx.Precision(sx.MX(E4M3), inputs=sx.MX(E4M3)),
}


def medians(calls, turns):
    """Seconds for each call, from turns in one run."""
    times = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            call()  # brings its data back into the cache
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own) for name, own in times.items()}


def stepper(precision):
    workload = workloads.WORKLOADS["pi_mnist"]
    peer = symfx_step.Peer(workload, False, precision)
    batch = peer.prepare(*next(iter(workloads.batches(workload))))
    return lambda: (peer.step(*batch), peer.wait())


def main():
    x, values = T.vector(), np.random.default_rng(0).standard_normal(2**24, "float32")
    rounded = sx.function([x], sx.quantize(x, E4M3), device=workloads.DEVICE)
    calls = {"own": lambda: rounded(values), "cast": lambda: values.astype(ml_dtypes.float8_e4m3fn)}
    own, cast = medians(calls, 9).values()
    print("| Measure | Time | Ratio |\n|---|---|---|")
    ratio = f"{cast / own:.1f} times as fast as ml_dtypes' cast"
    print(f"| Rounding 2^24 values to FP8 | {own * 1e3:.1f} ms | {ratio} |")
    steps = medians({name: stepper(precision) for name, precision in PRECISIONS.items()}, 100)
    for name, seconds in steps.items():
        print(
            f"| `pi_mnist` in {name} | {seconds * 1e3:.3g} ms | {seconds / steps['float32']:.2f} |"
        )


if __name__ == "__main__":
    main()
