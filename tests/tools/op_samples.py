"""PyTorch's own samples of its operators, run through `symfx.torch.wrap` in float32, with gradients.

python tests/tools/op_samples.py [--device cpu] [--most 20] [--share 0/2] [name ...]
"""

import argparse
import collections
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import symfx.torch

ENTRIES = {
    entry.full_name: entry
    for entry in op_db
    # PyTorch itself runs a jiterator only on a GPU.
    if torch.float32 in entry.supported_dtypes("cpu") and not entry.name.startswith("jiterator")
}
TOGETHER = 24
"""So many samples are imported as one module, since each import has a fixed cost."""


class Applying(torch.nn.Module):
    def __init__(self, entry):
        super().__init__()
        self.apply_entry = entry.__call__

    def forward(self, calls):
        return [self.apply_entry(*args, **kwargs) for args, kwargs in calls]


def compare(entry, samples, device):
    """Each side gets its own copy of the arguments, since some operators change theirs."""
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in samples]
    module = Applying(entry)
    own_calls, right_calls = copied(calls), copied(calls)
    found = tree_leaves(symfx.torch.wrap(module, device=device)(own_calls))
    expected = tree_leaves(module(right_calls))
    # What is random or uninitialised has only its shape and its dtype compared.
    if entry.has_nondeterministic_output or draws(module, copied(calls)):
        assert [(y.shape, y.dtype) for y in found] == [(y.shape, y.dtype) for y in expected]
        return
    close(found, expected)
    close(tensors_in(own_calls), tensors_in(right_calls))
    ends = [i for i, y in enumerate(expected) if getattr(y, "requires_grad", False)]
    seeds = {i: torch.randn_like(expected[i]) for i in ends}

    def gradients(outputs, calls):
        wrt = [x for x in tensors_in(calls) if x.requires_grad]
        cost = sum((outputs[i] * seed).sum() for i, seed in seeds.items())
        if not getattr(cost, "requires_grad", False):
            return [torch.zeros_like(x) for x in wrt]
        return torch.autograd.grad(cost, wrt, materialize_grads=True)

    close(gradients(found, own_calls), gradients(expected, right_calls))


def tensors_in(calls):
    return [x for x in tree_leaves(calls) if isinstance(x, torch.Tensor)]


def copied(calls):
    def copy(x):
        return x.detach().clone().requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copy, calls)


def draws(module, calls):
    """Whether a call draws random numbers. The entries put the generator back afterwards."""

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        found = False

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            state = torch.get_rng_state()
            result = func(*args, **(kwargs or {}))
            self.found |= not torch.equal(state, torch.get_rng_state())
            return result

    with Watching() as watching:
        module(calls)
    return watching.found


def close(found, expected):
    for own, right in zip(found, expected, strict=True):
        torch.testing.assert_close(own, right, rtol=1e-4, atol=1e-4, equal_nan=True)


def outcomes(name, device="numpy", most=None):
    """Yield "passed", the refusal or another error, for each sample of an entry."""
    entry = ENTRIES[name]
    torch.manual_seed(0)
    samples = list(entry.sample_inputs("cpu", torch.float32, requires_grad=entry.supports_autograd))
    if most is not None and len(samples) > most:
        samples = [samples[i * len(samples) // most] for i in range(most)]

    def of(group):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # PyTorch's, of what it deprecates.
                compare(entry, group, device)
        except Exception as error:
            if len(group) == 1:
                return [error]
            return [*of(group[: len(group) // 2]), *of(group[len(group) // 2 :])]
        return ["passed"] * len(group)

    for start in range(0, len(samples), TOGETHER):
        yield from of(samples[start : start + TOGETHER])


def kind_of(outcome):
    if isinstance(outcome, symfx.torch.UnsupportedError):
        return "refused"
    return "failed" if isinstance(outcome, Exception) else outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ENTRIES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--most", type=int, help="samples of each entry")
    parser.add_argument("--share", default="0/1", help="which part of the entries to run")
    args = parser.parse_args()
    part, parts = map(int, args.share.split("/"))
    totals = collections.Counter()
    for name in args.names[part::parts]:
        found = list(outcomes(name, args.device, args.most))
        counts = collections.Counter(map(kind_of, found))
        totals.update(f"samples {kind}" for kind in counts.elements())
        totals[f"entries {' and '.join(sorted(counts)) or 'without samples'}"] += 1
        print(name, dict(counts), flush=True)
        causes = (f"{kind_of(x)}: {' '.join(str(x).split())[:200]}" for x in found if x != "passed")
        for cause in list(dict.fromkeys(causes))[:3]:
            print("   ", cause)
    print(dict(totals))
    raise SystemExit(bool(totals["samples failed"]))


if __name__ == "__main__":
    main()
