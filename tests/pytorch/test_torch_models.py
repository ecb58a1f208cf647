"""Whole models, unedited, against PyTorch itself."""

import copy

import pytest

import symfx as sx

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

import symfx.torch  # noqa: E402

from tools import torch_models as models  # noqa: E402
from tools.support import ROOT, output_of, under_vgpu  # noqa: E402
from tools.torch_models import MODELS, check_training, close  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("way", ["wrapped", "graph"])
@pytest.mark.parametrize("name", MODELS)
def test_three_steps_equal_pytorchs(name, way):
    """The graph's last batch is smaller, as that of an epoch is."""
    make, batch = MODELS[name]
    check_training(make(), [batch(), batch(), batch(2) if way == "graph" else batch()], way)


def test_two_models_on_cuda():
    program = """
from tools.torch_models import *
torch.manual_seed(0)
for name, way in [("gpt2", "wrapped"), ("resnet", "wrapped"), ("lstm", "graph")]:
    make, batch = MODELS[name]
    check_training(make(), [batch() for _ in range(3)], way, "cuda")
    print(name)
"""
    assert under_vgpu("-c", program).split() == ["gpt2", "resnet", "lstm"]


def seq2seq():
    sizes = dict(vocab_size=models.WORDS, d_model=16, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return hf.T5ForConditionalGeneration(
        hf.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    )


def swin():
    sizes = dict(image_size=16, patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=4)
    return hf.SwinForImageClassification(hf.SwinConfig(**sizes, drop_path_rate=0.0))


@pytest.mark.parametrize(
    ("make", "batch"), [(seq2seq, models.padded_tokens), (swin, models.images)]
)
def test_other_architectures(make, batch):
    check_training(make(), [batch(), batch()], "wrapped", "numpy")


def test_lengths_that_vary_need_two_imports():
    module = models.llama()
    model = symfx.torch.wrap(module, device="numpy")
    for length in (7, 9, 4, 12):
        batch = models.padded_tokens(3, length)
        found, expected = (
            torch.autograd.grad(m(**batch).loss, module.lm_head.weight) for m in (model, module)
        )
        close(*found, *expected)
    assert len(model.functions) == 2


def test_generate_and_save_pretrained(tmp_path):
    module = models.gpt2().eval()
    model = symfx.torch.wrap(module, device="numpy")
    options = dict(
        max_new_tokens=4, pad_token_id=0, return_dict_in_generate=True, output_logits=True
    )
    ids = torch.tensor([[3, 4, 5]])
    found, expected = (m.generate(ids, **options) for m in (model, module))
    close(torch.stack(found.logits), torch.stack(expected.logits))
    assert model.functions

    model.save_pretrained(tmp_path)
    close(hf.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, module(ids).logits)


def test_a_cache_that_is_passed_in_grows():
    module = models.llama().eval()
    ids = torch.tensor([[3, 4, 5, 6]])
    cache = hf.DynamicCache()
    model = symfx.torch.wrap(module, device="numpy")
    with torch.no_grad():
        model(ids[:, :3], past_key_values=cache)
        close(model(ids[:, 3:], past_key_values=cache).logits, module(ids).logits[:, 3:])
    assert cache.get_seq_length() == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_checkpoint_in_16_bits_is_computed_in_float32(dtype):
    module, batch = models.llama().to(dtype), models.tokens()
    wide = copy.deepcopy(module).float()
    found, expected = symfx.torch.wrap(module, device="numpy")(**batch), wide(**batch)
    found.loss.backward()
    expected.loss.backward()
    close(found.loss, expected.loss)
    assert found.logits.dtype == dtype
    for p, right in zip(module.parameters(), wide.parameters(), strict=True):
        assert p.grad.dtype == dtype
        close(p.grad, right.grad, tolerance=torch.finfo(dtype).eps)

    m = symfx.torch.to_graph(module, **batch)
    close(sx.function(m.inputs, m.outputs.loss, device="numpy")(*batch.values()), expected.loss)


@pytest.mark.thorough
def test_distilgpt2_has_pytorchs_perplexity_and_learns_in_each_format():
    table = output_of(ROOT / "examples" / "torch_language_model.py", "--steps", 10, "--passages", 8)
    rows = {
        name: list(map(float, cells)) for name, *cells in map(str.split, table.splitlines()[1:])
    }
    assert list(rows) == ["pytorch", "float32", "fp8", "mxfp4", "nvfp4"]
    assert rows["float32"] == pytest.approx(rows["pytorch"], rel=1e-3)
    assert all(after < before for before, after in rows.values())


@pytest.mark.thorough
def test_the_resnet_learns_in_int8():
    assert float(output_of(ROOT / "examples" / "torch_resnet.py").split()[-1].rstrip("%")) < 10
