"""Small PyTorch models, each with a batch, and a comparison of their training with PyTorch's own."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import symfx as sx
import symfx.torch
from symfx import optim

WORDS = 50
RATE = 0.05
TEXT = dict(vocab_size=WORDS, hidden_size=16, intermediate_size=24, num_attention_heads=4)
NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


def tokens(batch=3, length=7):
    ids = torch.randint(WORDS, (batch, length))
    return dict(input_ids=ids, labels=ids)


def padded_tokens(batch=3, length=7):
    ids = torch.randint(WORDS, (batch, length))
    mask = (torch.arange(length) < torch.randint(2, length + 1, (batch, 1))).long()
    return dict(input_ids=ids * mask, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))


def images(batch=4, size=16):
    return dict(pixel_values=torch.randn(batch, 3, size, size), labels=torch.randint(2, (batch,)))


def sequences(batch=3, length=5):
    return dict(x=torch.randn(batch, length, 8), labels=torch.randint(4, (batch,)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 6, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(12, 4)

    def forward(self, x, labels):
        y, (h, c) = self.lstm(x)
        return {"loss": F.cross_entropy(self.head(y.mean(1)), labels) + (h * c).mean()}


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.block = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
        self.head = nn.Linear(8, 4)

    def forward(self, x, labels):
        y, shares = self.attention(x, x, x, key_padding_mask=x[..., 0] > 1.5)
        return {"loss": F.cross_entropy(self.head(self.block(y)[:, 0]), labels) + shares.var()}


def gpt2():
    dropouts = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    ends = dict(bos_token_id=0, eos_token_id=0)
    sizes = dict(vocab_size=WORDS, n_positions=32, n_embd=16, n_layer=2, n_head=2)
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **dropouts, **ends))


def llama(**options):
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(**TEXT, num_hidden_layers=2, num_key_value_heads=2, **options)
    )


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**TEXT, **NO_DROPOUT, num_hidden_layers=2))


def vit():
    config = hf.ViTConfig(**TEXT, num_hidden_layers=2, image_size=16, patch_size=4)
    return hf.ViTForImageClassification(config)


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return hf.ResNetForImageClassification(config)


def convnext():
    config = hf.ConvNextConfig(
        num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=0.5
    )
    return hf.ConvNextForImageClassification(config)


MODELS = {
    "gpt2": (gpt2, tokens),
    "llama": (llama, tokens),
    "bert": (bert, padded_tokens),
    "vit": (vit, images),
    "resnet": (resnet, images),
    "convnext": (convnext, images),
    "lstm": (Recurrent, sequences),
    "attention": (Attending, sequences),
}


def close(found, expected, what="", tolerance=1e-4):
    """The error may be this share of the largest expected value, and a trace more for zeros."""
    found, expected = (np.asarray(torch.as_tensor(x).detach().double()) for x in (found, expected))
    assert found.shape == expected.shape, what
    bound = tolerance * np.abs(expected).max(initial=0) + 1e-6
    np.testing.assert_allclose(found, expected, rtol=0, atol=bound, err_msg=what)


def steps_in_pytorch(model, batches):
    """Train, and yield each step's loss, gradients and new state."""
    optimiser = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
    for batch in batches:
        optimiser.zero_grad()
        loss = model(**batch)["loss"]
        loss.backward()
        optimiser.step()
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        yield loss, gradients, model.state_dict()


def steps_as_a_graph(model, batches, device):
    m = symfx.torch.to_graph(model, **batches[0])
    params = m.trainable
    gradients = sx.grad(m.outputs["loss"], params, disconnected_inputs="ignore")
    updates = optim.momentum(gradients, params, RATE, 0.9) | m.updates
    train = sx.function(m.inputs, [m.outputs["loss"], *gradients], updates, device=device)
    for batch in batches:
        loss, *found = train(*batch.values())
        m.copy_to(model)
        yield loss, {p.name: g for p, g in zip(params, found, strict=True)}, model.state_dict()


def check_training(module, batches, way, device="cpu"):
    """Train a module as a "graph" or "wrapped", and compare all with a copy that PyTorch trains."""
    expected = steps_in_pytorch(copy.deepcopy(module), batches)
    if way == "graph":
        found = steps_as_a_graph(module, batches, device)
    else:
        found = steps_in_pytorch(symfx.torch.wrap(module, device=device), batches)
    for (loss, *own), (right_loss, *right) in zip(found, expected, strict=True):
        close(loss, right_loss, "loss")
        for tensors, right_tensors in zip(own, right, strict=True):
            assert way == "graph" or tensors.keys() == right_tensors.keys()
            for name, value in right_tensors.items():
                close(tensors[name], value, name)
