"""Time one training step in each peer framework, each in its own process.

python run.py --workload pi_mnist --format dfxp --peer jax_jit --json
python run.py --workload pi_mnist --format dfxp            # all peers, interleaved
python run.py --workload pi_mnist --format dfxp --check    # do they agree?
python run.py --workload cifar10 --format tf32 --device cuda
"""

import argparse
import functools
import importlib
import itertools
import json
import math
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time

PEERS = {
    "cpu": ("torch_eager", "torch_compile", "jax_jit", "pytensor_numba", "symfx_step"),
    "cuda": ("torch_eager", "torch_compile", "jax_jit", "jax_scan", "symfx_step"),
}
WORKLOADS = ("pi_mnist", "wide_mlp", "mnist_conv", "cifar10")
# What products may round their operands to on a GPU. TF32 holds the codes of dfxp exactly.
FORMATS = {"dfxp": "tf32", "float32": "float32", "tf32": "tf32", "bf16": "bf16"}
TOLERANCE = {"dfxp": 0.1, "float32": 1e-2, "tf32": 0.1, "bf16": 0.3}
CHUNK = 32  # a round on a GPU is a multiple of this many steps
DENSE = ("pi_mnist", "wide_mlp")
DENSE_ONLY = ("pytensor_numba",)
SETTLE_S = 0.15  # lets the previous peer's worker threads stop spinning


def configure(threads, cache_dir, device="cpu"):
    """Set what the frameworks read at import time; workers inherit it."""
    os.environ["PEERS_DEVICE"] = os.environ["JAX_PLATFORMS"] = device
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the peers share the GPU's memory
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # would pin a slower BLAS kernel
        os.environ.pop(name, None)
    for name in ("OMP", "MKL", "OPENBLAS", "NUMBA"):
        os.environ[f"{name}_NUM_THREADS"] = str(threads)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])  # sizes XLA's pool
    # Keep freed tensors in glibc's heap, so that steps do not pay for page faults.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(1 << 30))
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(1 << 30))
    if cache_dir:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(cache_dir, "inductor")
        os.environ["TRITON_CACHE_DIR"] = os.path.join(cache_dir, "triton")
        os.environ["SYMFX_CACHE_DIR"] = os.path.join(cache_dir, "symfx")
        os.environ["PYTENSOR_FLAGS"] = "base_compiledir=" + os.path.join(cache_dir, "pytensor")


def worker(pipe, name, workload_name, number_format):
    """Answer requests until told to stop."""
    gpu = os.environ.get("PEERS_DEVICE") == "cuda"
    os.environ["PEERS_PRODUCTS"] = FORMATS[number_format] if gpu else "float32"
    import workloads

    workload = workloads.WORKLOADS[workload_name]
    peer = importlib.import_module(name).Peer(workload, number_format == "dfxp")
    batches = itertools.cycle([peer.prepare(*b) for b in workloads.batches(workload)])

    def seconds_per_step(steps):
        start = time.perf_counter()
        for _ in range(steps):
            peer.step(*next(batches))
        peer.wait()
        return (time.perf_counter() - start) / steps

    @functools.cache
    def gpu_round():
        """Steps in 20 ms, which hides the final wait. Graphs are captured here, untimed."""
        seconds_per_step(CHUNK)
        return CHUNK * math.ceil(0.02 / (CHUNK * seconds_per_step(CHUNK)))

    def rounds(budget_s):
        """(wall, CPU) seconds per step for rounds short enough to fit a time slice."""
        steps = gpu_round() if gpu else max(1, int(0.002 / seconds_per_step(1)))
        end, times = time.perf_counter() + budget_s, []
        while not times or time.perf_counter() < end:
            cpu = time.process_time()
            times.append((seconds_per_step(steps), (time.process_time() - cpu) / steps))
        return times

    requests = {
        "steps": seconds_per_step,
        "rounds": rounds,
        "state": peer.state,
        "profile": lambda: str(peer.profile(*next(batches))),
        "rss_mb": lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    for request, *args in iter(pipe.recv, None):
        pipe.send(requests[request](*args))


class Remote:
    """A peer in a process of its own."""

    def __init__(self, name, workload, number_format):
        context = multiprocessing.get_context("spawn")
        self.name = name
        self.pipe, child = context.Pipe()
        self.process = context.Process(target=worker, args=(child, name, workload, number_format))
        self.process.start()
        child.close()

    def ask(self, *request):
        self.pipe.send(request)
        return self.pipe.recv()

    def close(self):
        if self.process.is_alive():
            self.pipe.send(None)
        self.process.join()


def benchmark(peers, args):
    times = {peer: [] for peer in peers}
    for _ in range(args.turns):
        for peer in peers:
            time.sleep(SETTLE_S)
            times[peer] += peer.ask("rounds", 0.25)
    for peer in peers:
        wall, cpu = zip(*times[peer], strict=False)
        row = dict(
            peer=peer.name,
            workload=args.workload,
            format=args.format,
            device=args.device,
            threads=args.threads,
            median_ms=round(1e3 * statistics.median(wall), 4),
            min_ms=round(1e3 * min(wall), 4),
            median_cpu_ms=round(1e3 * statistics.median(cpu), 3),
            first_call_s=round(peer.first_call_s, 2),
            peak_rss_mb=round(peer.ask("rss_mb")),
            rounds=len(wall),
            load=round(os.getloadavg()[0], 2),
        )
        print(json.dumps(row) if args.json else "  ".join(f"{k}={v}" for k, v in row.items()))
    return True


def compare(state, expected_state, workload, number_format):
    """(ok, description) for two results of the same two steps.

    Summation order differs between libraries, and in fixed point a last-bit
    difference can flip a rounding or a maxout winner, so errors are judged
    relative to how far the steps moved each tensor.
    """
    import numpy as np
    import workloads

    start = workloads.initial_state(workloads.WORKLOADS[workload])
    (params, counters), (expected, expected_counters) = state, expected_state
    tensors = [
        (p[k], e[k], s[k]) for p, e, s in zip(params, expected, start, strict=False) for k in p
    ]
    error = np.max([np.linalg.norm(p - e) / np.linalg.norm(e - s) for p, e, s in tensors])
    equal = np.concatenate([(p == e).ravel() for p, e, _ in tensors]).mean()
    counter_error = np.abs(counters - expected_counters).max()
    ok = bool(error < TOLERANCE[number_format] and counter_error < 0.02)
    return ok, (
        f"relative error {error:.1e}, {equal:.4%} identical, "
        f"counter error {counter_error:.1e}: {'ok' if ok else 'MISMATCH'}"
    )


def check(peers, args):
    """Compare each peer with the first after two steps on the same data and masks."""
    for peer in peers:
        peer.ask("steps", 1)
    expected = peers[0].ask("state")
    passed = True
    for peer in peers[1:]:
        ok, description = compare(peer.ask("state"), expected, args.workload, args.format)
        print(f"{peer.name} vs {peers[0].name}: {description}")
        passed &= ok
    return passed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workload", choices=WORKLOADS, default="pi_mnist")
    parser.add_argument(
        "--format", choices=FORMATS, default="dfxp", help="tf32 and bf16 need a GPU"
    )
    parser.add_argument("--device", choices=PEERS, default="cpu")
    parser.add_argument(
        "--peer", action="append", help="module name; repeatable (default: all for the device)"
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=12, help="quarter-second turns per peer")
    parser.add_argument("--cold", action="store_true", help="start with empty compile caches")
    parser.add_argument("--check", action="store_true", help="compare results instead of timing")
    parser.add_argument("--json", action="store_true", help="print one JSON object per peer")
    args = parser.parse_args()
    names = args.peer or [
        p for p in PEERS[args.device] if args.workload in DENSE or p not in DENSE_ONLY
    ]
    if args.device == "cpu" and args.format in ("tf32", "bf16"):
        parser.error(f"--format {args.format} needs --device cuda")
    if args.check and len(names) < 2:
        parser.error("--check needs at least two peers")

    with tempfile.TemporaryDirectory() as scratch:
        configure(args.threads, scratch if args.cold else None, args.device)
        peers = []
        try:
            for name in names:
                peers.append(Remote(name, args.workload, args.format))
                peers[-1].first_call_s = peers[-1].ask("steps", 1)
            return 0 if (check if args.check else benchmark)(peers, args) else 1
        finally:
            for peer in peers:
                peer.close()


if __name__ == "__main__":
    sys.exit(main())
