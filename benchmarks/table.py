"""Run every benchmark, and print the tables of docs/benchmarks.md.

python benchmarks/table.py [--device cuda] [--threads 1 2] [--workload pi_mnist] [--profile]
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "peers"))
import run  # noqa: E402

OWN = "symfx_step"
ROWS = {  # symfx's format, whether it rounds the inputs, and the peers' format
    "dfxp": ("dfxp", False, "dfxp"),
    "dfxp, inputs quantized": ("dfxp", True, "dfxp"),
    "dfxp, inputs quantized; peers in float32": ("dfxp", True, "float32"),
    "float32": ("float32", False, "float32"),
}


def start(name, workload, number_format, quantize_inputs=False):
    """A contestant after its first step. One that compiled is started again, for its memory."""
    os.environ["PEERS_INPUTS"] = "fixed" if quantize_inputs else "float"
    for last in (False, True):
        peer = run.Remote(name, workload, number_format)
        if peer.ask("steps", 1) < 5 or last:
            return peer
        peer.close()


def measure(workload, args):
    """(median milliseconds, megabytes) of each contestant, from turns in one run."""
    names = [name for name in args.peer or run.PEERS[args.device] if name != OWN]
    keys = [
        (name, number_format, False)
        for name in names
        if workload in run.DENSE or name not in run.DENSE_ONLY
        for number_format in ("dfxp", "float32")
    ]
    keys += dict.fromkeys((OWN, *row[:2]) for row in ROWS.values())
    peers, times = {}, {key: [] for key in keys}
    try:
        for key in keys:
            peers[key] = start(key[0], workload, *key[1:])
        for _ in range(args.turns):
            for key, peer in peers.items():
                time.sleep(run.SETTLE_S)
                times[key] += [wall for wall, _ in peer.ask("rounds", 0.25)]
        results = {k: (1e3 * statistics.median(times[k]), peers[k].ask("rss_mb")) for k in keys}
        if args.profile:
            print(f"{workload}\n{peers[OWN, 'dfxp', True].ask('profile')}\n", file=sys.stderr)
        return results
    finally:
        for peer in peers.values():
            peer.close()


def shown(ms, mb):
    return f"{float(f'{ms:.3g}'):g} ms, {mb:.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=run.PEERS, default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--workload", choices=run.WORKLOADS, nargs="+", default=run.WORKLOADS)
    parser.add_argument("--peer", nargs="+", help="default: all for the device")
    parser.add_argument("--turns", type=int, default=8, help="quarter-second turns of each")
    parser.add_argument("--profile", action="store_true", help="print symfx's profiles on stderr")
    args = parser.parse_args()
    cores = os.sched_getaffinity(0)
    print("| Workload | Threads | symfx's format | symfx | Fastest peer | Peer / symfx |")
    print("|---|---|---|---|---|---|")
    for threads in args.threads:
        os.sched_setaffinity(0, cores)
        run.configure(threads, None, args.device)
        for workload in args.workload:
            results = measure(workload, args)
            for label, (own_format, quantized, their_format) in ROWS.items():
                ms, mb = results[OWN, own_format, quantized]
                peers = {
                    k[0]: v for k, v in results.items() if k[0] != OWN and k[1] == their_format
                }
                best = min(peers, key=peers.get)
                theirs = shown(*peers[best])
                cells = f"{shown(ms, mb)} | `{best}`: {theirs} | {peers[best][0] / ms:.2f}"
                print(f"| `{workload}` | {threads} | {label} | {cells} |", flush=True)
    print(flush=True)
    os.sched_setaffinity(0, cores)
    run.configure(1, None, args.device)
    for script in ("overheads.py", "formats.py", "lstm.py", "library.py"):
        subprocess.run([sys.executable, Path(__file__).with_name(script), args.device], check=True)
        print(flush=True)


if __name__ == "__main__":
    main()
