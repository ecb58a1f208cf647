"""Programs and files of the latest release keep working. surface.json says what it offered."""

import importlib
import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools import pickled, surface
from tools.exported import check_integer_layer, executed
from tools.models import Model, X, Y, network, normalising_network, trained, values
from tools.support import SAMPLES, output_of

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text("utf-8"))
MODULES = {
    *RELEASED["modules"],
    "symfx.codegen.errors",
    "symfx.export.codes",
    "symfx.export.graphs",
}
POSITIONAL = ("positional_only", "positional_or_keyword")


def accepts(new, old):
    """Whether every call that suits the parameters `old` means the same for `new`."""
    positional = [entry for entry in old if entry[1] in POSITIONAL]
    added = [entry for entry in new if entry not in old]
    return (
        new[: len(positional)] == positional
        and all(entry in new for entry in old)
        and all(len(entry) == 3 or entry[1].startswith("var_") for entry in added)
    )


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        (lambda a, b=1, c=2: 0, True),
        (lambda a, b=1, **more: 0, True),
        (lambda a, b=2: 0, False),
        (lambda a, c=2, b=1: 0, False),
        (lambda a, *, b=1: 0, False),
        (lambda a, b=1, *, c: 0, False),
        (lambda x, b=1: 0, False),
    ],
)
def test_the_guard_tells_a_break_from_an_addition(new, compatible):
    assert accepts(surface.parameters(new), surface.parameters(lambda a, b=1: 0)) == compatible


def test_every_module_imports_and_hides_no_name():
    """A process of its own shows that no path relies on an earlier import."""
    program = """
import importlib, sys
for path in sys.argv[1:]:
    importlib.import_module(path)
    eval(path, {"symfx": sys.modules["symfx"]})
import symfx
print(symfx.elementwise(abs)(-2.0).eval())
"""
    assert output_of("-c", program, *RELEASED["modules"]) == "2.0\n"


def resolved(path):
    """The object at a dotted path, found as `from module import name` would find it."""
    parts = path.split(".")
    cut = max(n for n in range(1, len(parts)) if ".".join(parts[:n]) in MODULES)
    thing = importlib.import_module(".".join(parts[:cut]))
    for name in parts[cut:]:
        thing = getattr(thing, name)
    return thing


def test_every_name_takes_the_same_arguments():
    broken = []
    for path, old in RELEASED["names"].items():
        new = surface.parameters(resolved(path))
        if old is not None and not (new is not None and accepts(new, old)):
            broken.append(f"{path} took {old}, and takes {new}")
    assert broken == []


def test_instances_keep_their_attributes():
    for thing in surface.instances():
        names = RELEASED["attributes"][type(thing).__name__]
        assert [name for name in names if not hasattr(thing, name)] == []


def test_theanos_names_remain():
    now = surface.theano_names()
    for path, names in RELEASED["theano"].items():
        assert set(names) - set(now[path]) == set()


def test_every_pass_answers_to_its_name():
    train = surface.training_function()
    listings = {name: sx.dprint(train, after=name, file="str") for name in RELEASED["passes"]}
    assert all(name in train.passes and train.passes.get(name) for name in listings)
    assert train.passes["count"] is train.graph

    def first_with(text):
        return next(name for name, listing in listings.items() if text in listing)

    assert first_with("Quantize") == "quantize"
    assert first_with("Accumulator(6)") == "equip"
    assert first_with("Overflow") == "count"
    assert first_with("OrderedDot") == "accumulate"


def test_every_flag_remains():
    now = surface.flags()
    for flag, (count, default, choices) in RELEASED["flags"].items():
        assert now[flag][:2] == [count, default], flag
        assert set(choices) <= set(now[flag][2]), flag


def test_a_format_and_an_op_may_override_the_released_hooks():
    class Stepped(sx.Format):
        bits, largest, grid = 8, 100.0, (4,)

        def formula(self, x, *grid, noise=None):
            return x * grid[0].to(x.dtype)

    class Positives(sx.ops.Primitive):
        tallies = True

        def make_node(self, x):
            return self.node([x], "int64", [])

        def tally(self, node, at, x):
            return [x(at) > 0]

    x = T.vector()
    f = sx.function([x], [sx.quantize(x, Stepped()), Positives()(x)], device="cpu", lazy=True)
    assert [y.tolist() for y in f([1, -2, 3])] == [[4, -8, 12], 2]
    assert sx.Fixed(8, 5).grid == (8, 2)


@pytest.mark.parametrize("name", ["checkpoint-v1.npz", "checkpoint-v2.npz"])
def test_a_checkpoint_opens_whole(tmp_path, name):
    train, _, params = network()
    assert sx.load(SAMPLES / name, train) == {"steps": 4}
    sx.save(tmp_path / "again.npz", train)
    with np.load(SAMPLES / name) as old, np.load(tmp_path / "again.npz") as new:
        for key in set(old) - {"@manifest"}:
            assert_array_equal(new[key], old[key])
    for _ in range(3):
        train(X, Y)
    assert values(params) == values(trained(7)[2])


def test_a_checkpoint_opens_although_its_sites_have_changed():
    """The file has four steps, and the loss of the fifth. The gains are beyond the initial range."""
    path = SAMPLES / "checkpoint-v1-normalising.npz"
    train, predict, state = normalising_network()
    with pytest.warns(sx.CheckpointWarning, match="fresh: .*gain.storage.*Unused: .*mean.bias"):
        extra = sx.load(path, [train, predict])
    with np.load(path) as saved:
        assert values(state) == [saved[x.name].tolist() for x in state]
    assert train(X, Y) == pytest.approx(extra["next_loss"], rel=0.01)
    assert state[2].get_value() == pytest.approx(40, abs=0.1)


def test_exported_codes_and_onnx_open():
    codes = np.load(SAMPLES / "codes-v1.npz")
    check_integer_layer(codes)
    for (result,) in executed(SAMPLES / "model-v1.onnx", codes["input/0"]):
        assert_array_equal(result, codes["output/0"])


def test_a_search_resumes(tmp_path):
    path = shutil.copy(SAMPLES / "search-v1.json", tmp_path)
    found = sx.search_widths(Model(interrupt=1), 0.01, trials=3, path=path)
    assert found.best.widths["weights"] == 9


def test_a_sweep_resumes(tmp_path):
    path = shutil.copy(SAMPLES / "sweep-v1.json", tmp_path)
    assert sx.sweep(None, [sx.Fixed(8, 4), "fp8"], 1, path) == [{"error": 0.25}, 0.5]


class OnlySymfx(pickle.Unpickler):
    """Loads nothing but what symfx defines, and NumPy's arrays and generators."""

    NUMPY = {
        "BitGenerator", "PCG64", "SeedSequence", "__bit_generator_ctor", "__generator_ctor",
        "__pyx_unpickle_SeedSequence", "_reconstruct", "dtype", "ndarray", "scalar",
    }  # fmt: skip

    def find_class(self, module, name):
        package = module.split(".")[0]
        if (module, name) == ("builtins", "object"):
            return object
        if "." not in name and package in ("numpy", "symfx"):
            found = super().find_class(module, name)
            if name in self.NUMPY or found.__module__.startswith("symfx."):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} may not be loaded")


def test_a_pickled_function_goes_on_training():
    sample = OnlySymfx(io.BytesIO((SAMPLES / "training.pickle").read_bytes())).load()
    network, train = OnlySymfx(io.BytesIO(sample["state"])).load()
    before = values(network.params)
    assert pickled.steps(train, 4) == pytest.approx(sample["losses"], rel=1e-5)
    assert values(network.params) != before
    assert train.precision.sites["W1.weight"].steps == 7
