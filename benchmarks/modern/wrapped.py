"""Time a training step of a model from transformers: wrapped by symfx, and in PyTorch itself.

python benchmarks/modern/wrapped.py llama torch torchao float32 fp8 [--threads 2] [--cold]

"torch" is plain float32, and "torchao" its emulated FP8. Any other name is symfx in "float32", or
under that recipe. All use the same loop, with PyTorch's AdamW.
"""

import argparse
import os
import statistics
import tempfile

from run import Contestant, configure


def llama(torch, hf):
    sizes = dict(vocab_size=4096, hidden_size=256, intermediate_size=688, num_attention_heads=4)
    ids = torch.randint(sizes["vocab_size"], (8, 128))
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=4))
    return model, dict(input_ids=ids, labels=ids)


def bert(torch, hf):
    sizes = dict(vocab_size=4096, hidden_size=256, intermediate_size=1024, num_attention_heads=4)
    ids = torch.randint(sizes["vocab_size"], (8, 128))
    model = hf.BertForMaskedLM(hf.BertConfig(**sizes, num_hidden_layers=4))
    return model, dict(input_ids=ids, labels=ids)


def resnet(torch, hf):
    sizes = dict(embedding_size=32, hidden_sizes=[32, 64, 128], depths=[2, 2, 2])
    model = hf.ResNetForImageClassification(
        hf.ResNetConfig(**sizes, layer_type="basic", num_labels=10)
    )
    return model, dict(pixel_values=torch.randn(32, 3, 96, 96), labels=torch.randint(10, (32,)))


MODELS = {"llama": llama, "bert": bert, "resnet": resnet}


class Loop:
    """A plain training loop. Its model is built before the first step's time starts."""

    def __init__(self, contestant):
        import torch
        import transformers

        model, self.name = contestant
        torch.manual_seed(0)
        self.model, self.batch = MODELS[model](torch, transformers)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), 1e-4)

    def converted(self):
        if self.name == "torch":
            return self.model
        if self.name == "torchao":
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training

            return convert_to_float8_training(self.model, config=Float8LinearConfig(emulate=True))
        import symfx as sx
        import symfx.torch

        precision = None if self.name == "float32" else sx.Precision(sx.recipe(self.name))
        return symfx.torch.wrap(self.model, precision)

    def step(self):
        model = self.converted()

        def step():
            self.optimiser.zero_grad()
            loss = model(**self.batch).loss
            loss.backward()
            self.optimiser.step()
            return loss.item()

        return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("contestants", nargs="+")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--cold", action="store_true", help="start each from an empty cache")
    parser.add_argument("--keep-heap", action="store_true", help="make glibc keep what is freed")
    args = parser.parse_args()

    contestants = {}
    with tempfile.TemporaryDirectory() as caches:
        for name in args.contestants:
            configure(args.threads, args.cold and os.path.join(caches, name))
            if not args.keep_heap:
                del os.environ["MALLOC_MMAP_THRESHOLD_"], os.environ["MALLOC_TRIM_THRESHOLD_"]
            contestants[name] = Contestant(Loop, (args.model, name))
        for _ in range(args.turns):
            for own in contestants.values():
                own.take_turn()

    first = statistics.median(contestants[args.contestants[0]].times)
    print("| Model | Contestant | First loss | First step, s | Step, ms | Speed | Peak MB |")
    print("|---|---|---|---|---|---|---|")
    for name, own in contestants.items():
        seconds = statistics.median(own.times)
        times = f"{own.first_seconds:.1f} | {1e3 * seconds:.0f} | {first / seconds:.2f}"
        print(f"| {args.model} | {name} | {own.loss:.4f} | {times} | {own.ask('memory'):.0f} |")
        own.pipe.send(None)
        own.process.join()


if __name__ == "__main__":
    main()
