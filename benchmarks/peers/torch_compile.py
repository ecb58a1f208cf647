"""torch.compile (Inductor): the eager step as one graph, replayed on a GPU as a CUDA graph."""

import torch
import torch_eager
from workloads import DEVICE, HALF, scales

GPU = DEVICE == "cuda"


@torch.library.custom_op("peers::matmul", mutates_args=())
def onednn_matmul(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Opaque to Inductor, whose own oneDNN lowering fails on computed weights."""
    return torch_eager.matmul(a, b, bias)


@onednn_matmul.register_fake
def _(a, b, bias=None):
    return a.new_empty(a.shape[0], b.shape[1])


def replayed(step):
    """Run the first step as it is, then replay one CUDA graph per batch, so that no input is copied."""
    graphs, stream, pool = {}, torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    warm = False

    def run(x, t, masks):
        nonlocal warm
        if not warm:  # compiles and autotunes, which cannot be captured
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                step(x, t, masks)
            torch.cuda.synchronize()
            warm = True
            return
        if id(x) not in graphs:
            graphs[id(x)] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graphs[id(x)], pool=pool, stream=stream):
                step(x, t, masks)
        graphs[id(x)].replay()

    return run


class Peer(torch_eager.Peer):
    def __init__(self, workload, dfxp):
        super().__init__(workload, dfxp)
        # Tensors, so that a new range or learning rate does not recompile.
        self.scales = torch_eager.to_device(scales(workload))
        self.lr, self.momentum = (
            torch.tensor(self.lr, device=DEVICE),
            torch.tensor(self.momentum, device=DEVICE),
        )
        if torch_eager.ONEDNN:
            self.matmul = torch.ops.peers.matmul.default
        if GPU:  # combo kernels merge small independent kernels; they were tried only on this case
            options = dict(
                combo_kernels=dfxp and all(layer.kind != "conv" for layer in workload.layers)
            )
            self.step = replayed(
                torch.compile(self.step, fullgraph=True, dynamic=False, options=options)
            )
        else:
            self.step = torch.compile(self.step, fullgraph=True, dynamic=False)

    def round_to_grid(self, x, scale, top):
        x = x * scale
        x = (x + torch.where(x < 0, -HALF, HALF)).trunc()
        return x.clamp(-top, top) * (1 / scale)

    def overflow_rates(self, x, limit):
        size = x.abs()
        if GPU and x.ndim <= 2:  # per row, which needs no second kernel; gather() finishes the sum
            return [
                (size >= bound).float().view(len(x), -1).mean(1) for bound in (limit, limit / 2)
            ]
        return (size >= limit).float().mean(), (size >= limit / 2).float().mean()

    def gather(self, rates):
        """One reduction for all the partial rates of one length."""
        if not GPU:
            return torch.stack(rates)
        rates, result = [r.reshape(-1) for r in rates], list(rates)
        for length in sorted({len(r) for r in rates}):
            group = [n for n, r in enumerate(rates) if len(r) == length]
            means = torch.stack([rates[n] for n in group]).mean(1)
            for row, n in enumerate(group):
                result[n] = means[row]
        return torch.stack(result)

    def equal(self, a, b):
        return (a == b).float()
