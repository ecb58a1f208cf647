"""The network: a transformer decoder with RMS norms, rotary positions and GELU."""

from __future__ import annotations

import numpy as np

from symfx import nn
from symfx.graph import Variable
from symfx.tensor.nnet import gelu

WIDTH = 64
HEADS = 2
BLOCKS = 2


class DecoderBlock(nn.Module):
    """Causal attention and then a feed-forward network, each on a normalised copy, and added on."""

    def __init__(self, name: str, width: int, heads: int, rng: np.random.Generator) -> None:
        self.norms = [nn.RMSNorm(f"{name}.norm{i}", width) for i in range(2)]
        self.attention = nn.SelfAttention(
            f"{name}.attn", width, heads, rng, causal=True, rotary=True, bias=False
        )
        self.up = nn.Linear(f"{name}.up", width, 4 * width, rng, bias=False)
        self.down = nn.Linear(f"{name}.down", 4 * width, width, rng, bias=False)

    def __call__(self, h: Variable) -> Variable:
        h += self.attention(self.norms[0](h))
        return h + self.down(gelu(self.up(self.norms[1](h)), approximate=True))


class Gpt(nn.Module):
    """Gives the scores of the next character at each place of `(B, L)` characters."""

    def __init__(
        self,
        characters: int,
        seed: int,
        width: int = WIDTH,
        heads: int = HEADS,
        blocks: int = BLOCKS,
    ) -> None:
        rng = np.random.default_rng(seed)
        self.embedding = nn.Embedding("characters", characters, width, rng)
        self.blocks = [DecoderBlock(f"h{i}", width, heads, rng) for i in range(blocks)]
        self.norm = nn.RMSNorm("norm", width)
        self.head = nn.Linear("head", width, characters, rng, bias=False, std=0.02)

    def __call__(self, characters: Variable) -> Variable:
        h = self.embedding(characters)
        for block in self.blocks:
            h = block(h)
        return self.head(self.norm(h))
