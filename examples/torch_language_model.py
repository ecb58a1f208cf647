"""Score and fine-tune distilgpt2 in several formats, on the language reference that Python's `help` shows.

It needs PyTorch and transformers, which downloads the model.
"""

import argparse
import copy
import math
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import symfx as sx
import symfx.torch

NAME = "distilbert/distilgpt2"
BATCH, LENGTH = 4, 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("formats", nargs="*", default=["pytorch", "float32", "fp8", "mxfp4", "nvfp4"])
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--passages", type=int, default=32, help="how many are scored")
args = parser.parse_args()

# Some topics repeat others, so each paragraph is taken once. The last tenth is kept for scoring.
text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False).input_ids
passages = tokens[0].unfold(0, LENGTH, LENGTH)
to_learn, to_score = passages.tensor_split([len(passages) * 9 // 10])
pretrained = AutoModelForCausalLM.from_pretrained(NAME)  # It comes with dropout turned off.


def model_in(format):
    """A copy of the model. As is usual, its head stays in float32."""
    module = copy.deepcopy(pretrained)
    if format == "pytorch":
        return module
    if format == "float32":
        return symfx.torch.wrap(module)
    return symfx.torch.wrap(module, sx.Precision(sx.recipe(format), layers={"lm_head*": None}))


@torch.no_grad()
def perplexity(model):
    batches = to_score[: args.passages].split(BATCH)
    total = sum(len(ids) * model(input_ids=ids, labels=ids).loss.item() for ids in batches)
    return math.exp(total / sum(map(len, batches)))


def fine_tune(model):
    torch.manual_seed(0)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(args.steps):
        ids = to_learn[torch.randint(len(to_learn), (BATCH,))]
        model(input_ids=ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()


print(f"{'format':8} {'before':>10} {'after':>10}")
for format in args.formats:
    model = model_in(format)
    before = perplexity(model)
    fine_tune(model)
    print(f"{format:8} {before:10.4f} {perplexity(model):10.4f}", flush=True)
