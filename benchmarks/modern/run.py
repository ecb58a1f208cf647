"""Time a training step of today's networks, in symfx's formats and in its peers.

python benchmarks/modern/run.py gpt float32 fp8 int8 torch torch_compile jax [--threads 2] [--cold]

Each contestant runs in a process of its own, and they take turns. The peers compute in float32, or
in bfloat16, either of which is cheaper there than any simulation of a narrow format.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time

from frameworks import PEERS, InSymfx
from models import MODELS

SETTLE_S = 0.05
"""The pause before each turn, in which the last contestant's threads stop spinning."""
HOPELESS = 5
"""A peer that is so many times slower than the fastest gets no further turns."""


def serve(pipe, kind, name, *model):
    """Make a first step, and then answer requests until told to stop."""
    framework = kind(name)
    start = time.perf_counter()
    step = framework.step(*model)
    pipe.send((step(), time.perf_counter() - start))
    for request in iter(pipe.recv, None):
        if request == "step":
            start = time.perf_counter()
            step()
            pipe.send(time.perf_counter() - start)
        elif request == "memory":
            pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        else:
            pipe.send(framework.profile())


class Contestant:
    """A framework's step, in a process that has made the first one."""

    def __init__(self, kind, name, *model):
        context = multiprocessing.get_context("spawn")
        self.pipe, child = context.Pipe()
        self.process = context.Process(target=serve, args=(child, kind, name, *model), daemon=True)
        self.process.start()
        child.close()
        self.loss, self.first_seconds = self.pipe.recv()
        self.times = []

    def ask(self, request):
        self.pipe.send(request)
        return self.pipe.recv()

    def take_turn(self):
        time.sleep(SETTLE_S)
        self.times.append(self.ask("step"))
        if self.times[-1] < 1:  # The first step of a turn brings its data back into the cache.
            self.times[-1] = self.ask("step")


def configure(threads, caches):
    """Set the environment that the contestants inherit."""
    for name in ("OMP", "MKL", "OPENBLAS", "NUMBA"):
        os.environ[f"{name}_NUM_THREADS"] = str(threads)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])  # This sizes XLA's pool.
    # Freed tensors stay in glibc's heap, so that the peers do not pay for page faults.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = os.environ["MALLOC_TRIM_THRESHOLD_"] = str(1 << 30)
    if caches:
        os.environ["SYMFX_CACHE_DIR"] = os.path.join(caches, "symfx")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(caches, "torch")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("contestants", nargs="+", help=f"symfx's variants, or {', '.join(PEERS)}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--cold", action="store_true", help="start each from empty caches")
    parser.add_argument("--profile", action="store_true", help="print symfx's profiles on stderr")
    args = parser.parse_args()

    contestants = {}
    with tempfile.TemporaryDirectory() as caches:
        for name in args.contestants:
            configure(args.threads, args.cold and os.path.join(caches, name))
            uses_adam = args.model == "gpt"
            kind = PEERS.get(name, InSymfx)
            contestants[name] = Contestant(kind, name, MODELS[args.model], uses_adam)
        peers = [own for name, own in contestants.items() if name in PEERS]
        for turn in range(args.turns):
            fastest = min((min(peer.times) for peer in peers), default=0) if turn else 0
            for own in contestants.values():
                if not turn or own not in peers or min(own.times) < HOPELESS * fastest:
                    own.take_turn()

    in_float32 = ("float32", "torch", "torch_compile", "jax")
    losses = [own.loss for name, own in contestants.items() if name in in_float32]
    if losses and max(losses) - min(losses) > 1e-4:
        sys.exit(f"the first losses in float32 disagree: {losses}")

    print("| Model | Threads | Contestant | First loss | First step, s | Step, ms | Peak MB |")
    print("|---|---|---|---|---|---|---|")
    for name, own in contestants.items():
        step = f"{1e3 * statistics.median(own.times):.1f}"
        cells = f"{own.loss:.4f} | {own.first_seconds:.1f} | {step} | {own.ask('memory'):.0f}"
        print(f"| {args.model} | {args.threads} | {name} | {cells} |", flush=True)
    for name, own in contestants.items():
        if args.profile and name not in PEERS:
            print(f"{name}\n{own.ask('profile')}\n", file=sys.stderr)
        own.pipe.send(None)
        own.process.join()


if __name__ == "__main__":
    main()
