"""Theano programs, each in a process of its own. Values are those that Theano 1.0.5 gives."""

import importlib.util
import json
import os
import re

import numpy as np
import pytest

from symfx.data import SAMPLE

from tools.support import ROOT, output_of, python

PROGRAMS = ROOT / "tests" / "compat" / "programs"
HEADER = "import numpy as np, theano, theano.tensor as T\n"


@pytest.fixture
def program(tmp_path):
    def run(text, *options, flags="floatX=float32"):
        (tmp_path / "program.py").write_text(HEADER + text)
        return python(
            "-m", "symfx.compat", *options, tmp_path / "program.py", "-x", THEANO_FLAGS=flags
        )

    return run


@pytest.fixture
def passes(program):
    def check(*args, **options):
        result = program(*args, **options)
        assert result.returncode == 0, result.stderr

    return check


def test_dtype_rules(passes):
    passes("""
x, dtypes = T.vector(), lambda *xs: " ".join(x.dtype for x in xs)
assert dtypes(x * 2, 0.1 * x, x * 40000, x * np.float64(.1)) == "float32 float32 float64 float64"
assert dtypes(x * T.wvector(), T.maximum(x, T.ivector())) == "float32 float64"
assert dtypes(x / x.shape[0], x.mean(), x.var()) == "float64 float32 float32"
assert dtypes(T.switch(x > 0, 1, -1), T.bvector() + 100, T.lvector() / 2) == "int8 int8 float32"
assert (T.constant(1., dtype="float64") * 0.1).eval() == float(np.float32(0.1))
""")
    passes(
        'assert T.vector().dtype == "float64" and (T.fvector() * .5).dtype == "float32"', flags=""
    )


def test_a_numpy_function_cannot_fill_an_array_from_a_variable(program):
    result = program("""
x, array = T.vector(), np.ones(2, "float32")
array += x
print(array.eval({x: [1, 2]}))
np.exp(x, out=np.empty(2))
""")
    assert result.stdout == "[2. 3.]\n" and "TypeError" in result.stderr


def test_old_paths_and_signatures(passes):
    passes("""
import pickle, sys
from theano import pp, Param
from theano.ifelse import ifelse
from theano.sandbox.rng_mrg import MRG_RandomStreams
from theano.tensor.nnet import conv
from theano.tensor.signal import downsample, pool
from theano.tensor import *
assert sys.argv[1:] == ["-x"] and __name__ == "__main__"
a, b = T.dscalars("a", "b")
f = theano.function([a, Param(b, default=1)], ifelse(a > b, a, a + b), "FAST_RUN")
assert (f(3), f(0), f(0, b=5), pickle.loads(pickle.dumps(f))(0)) == (3, 1, 5, 1)
image, window = np.arange(4.).reshape(1, 1, 1, 4), np.array([[[[1., 10]]]])
assert conv.conv2d(image, window, image_shape=image.shape).eval().ravel().tolist() == [1, 12, 23]
assert downsample.max_pool_2d(image, ds=(1, 2), st=None).eval().ravel().tolist() == [1, 3]
back = T.nnet.abstract_conv.AbstractConv2d_gradInputs(subsample=(1, 2))(window, image, (1, 8))
assert back.eval().ravel().tolist() == [0, 0, 10, 1, 20, 2, 30, 3]
assert MRG_RandomStreams(1).uniform((2,), nstreams=2).eval().shape == (2,)
assert T.shared_randomstreams.RandomStreams(1).binomial(n=1, p=.5, size=(2,)).dtype == "int64"
assert not isinstance(theano.shared(1.), T.TensorVariable) and isinstance(a, TensorVariable)
assert theano.grad(a, [b], disconnected_inputs="ignore", return_disconnected="None") == [None]
assert theano.gof.graph.is_same_graph(a * 2, a * 2) and not theano.gof.is_same_graph(a * 2, a * 3)
double = theano.compile.ops.as_op([T.dscalar], [T.dscalar])(lambda x: x * 2)
assert double(a).eval({a: 2}) == 4 and T.round(a).eval({a: 2.5}) == 2
""")
    passes("assert T.round(T.constant(2.5)).eval() == 3", "--round-away")


def test_what_programs_rely_on(tmp_path):
    options = "-q", "-c", os.devnull, "-p", "no:cacheprovider", "--confcutdir", PROGRAMS
    report = output_of(
        "-m", "symfx.compat", "-m", "pytest", *options, PROGRAMS / "reliances.py", cwd=tmp_path
    )
    assert "19 passed" in report


def test_expressions_have_theanos_dtypes_and_values():
    expected = json.loads((PROGRAMS / "expressions.json").read_text())
    found = json.loads(output_of("-m", "symfx.compat", PROGRAMS / "expressions.py"))
    assert found.keys() == expected.keys()
    for text, (dtype, shape, numbers) in expected.items():
        assert found[text][:2] == [dtype, shape], text
        np.testing.assert_allclose(found[text][2], numbers, 1e-6, 1e-9, err_msg=text)


def test_the_grad_of_an_op_from_graph_counts_as_it_did_before_theano_1(passes):
    passes("""
a, x = T.vector(), T.vector()
op = theano.OpFromGraph([a], [T.round(a)])
op.grad = lambda inputs, grads: [3 * grads[0]]
assert T.grad(op(x).sum(), x).eval({x: [0.3]}).tolist() == [3]
""")


def test_every_function_of_the_tensor_language_pickles(passes):
    passes("""
import inspect, pickle
from theano.tensor.signal import pool
for module in (T, T.nnet, T.nnet.abstract_conv, T.extra_ops, T.nlinalg, theano.gradient, pool):
    for name in module.__all__:
        if callable(function := getattr(module, name)):
            assert callable(pickle.loads(pickle.dumps(function))), name
""")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_settings_come_from_theanorc_and_then_from_flags(encoding, tmp_path):
    text = "# Réglages\r\n[global]\r\nfloatX = float32\r\non_unused_input = warn\r\n[lib]\r\ncnmem = 1\r\n"
    (tmp_path / ".theanorc").write_bytes(text.encode(encoding))
    (tmp_path / "a.py").write_text(
        "from theano import config as c; print(c.floatX, c.on_unused_input)"
    )
    settings = dict(HOME=str(tmp_path), THEANO_FLAGS="on_unused_input=ignore")
    assert output_of("-m", "symfx.compat", tmp_path / "a.py", **settings) == "float32 ignore\n"


def test_a_gpu_that_is_missing_is_named(program):
    text = "print((T.constant(1) + 1).eval())"
    result = program(text, flags="device=cuda99")
    assert result.stdout == "2\n" and "GPU 99 was asked for" in result.stderr
    assert program(text, flags="device=cuda99,force_device=True").returncode


def test_a_truncated_normal_is_cut_at_two_deviations(passes):
    passes("""
from theano.sandbox.rng_mrg import MRG_RandomStreams
draws = MRG_RandomStreams(1).normal((20000,), 1, 3, truncate=True, nstreams=2).eval()
assert 5.9 < abs(draws - 1).max() <= 6.001
""")


def test_removed_names_come_back(passes):
    passes("""
import collections, cPickle, pkg_resources, time
assert isinstance([], collections.Iterable) and np.int is int and time.clock() > 0
assert np.cast["float32"](1).dtype == "float32" and list(xrange(2)) == [0, 1]
assert pkg_resources.get_distribution("numpy").version == np.__version__
assert cPickle.loads(cPickle.dumps(3)) == 3
""")


def test_scalar_ops(passes):
    passes("""
from theano.scalar.basic import UnaryScalarOp, same_out_nocomplex
def op(code):
    class Own(UnaryScalarOp):
        def c_code(self, node, name, inputs, outputs, sub):
            return code % dict(x=inputs[0], z=outputs[0])
        def grad(self, inputs, gout):
            return gout
    return T.elemwise.Elemwise(Own(same_out_nocomplex, name="own"))
x = T.vector()
at = {x: [0.5, -2.5, 2049]}
assert op("%(z)s = round(%(x)s);")(x).eval(at).tolist() == [1, -3, 2049]
assert op("%(z)s = __half2float(__float2half_rn(%(x)s));")(x).eval(at)[2] == 2048
y = op("%(z)s = %(x)s > 0 && !(%(x)s >= 9) ? -7 / 2 * 1.f : (int)%(x)s %% 2 - fabsf(%(x)s);")(x)
assert y.eval(at).tolist() == [-3, -2.5, -2048] and T.grad(y.sum(), x).eval(at).tolist() == [1] * 3
class Slow(UnaryScalarOp):
    impl = staticmethod(lambda x: len(str(x)))
assert T.Elemwise(Slow())(x).eval(at).tolist() == [3, 4, 6]
""")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("import theano.sparse", "", "symfx does not support the module theano.sparse"),
        ("T.nnet.nothing", "", "symfx does not support theano.tensor.nnet.nothing"),
        ("", "device=opencl", "device must be cpu, gpu or cuda"),
        ("", "floatX=int8", "floatX must be"),
        ("", "cast_policy=numpy", "symfx does not support cast_policy=numpy"),
        ("theano.OpFromGraph([], [], rop_overrides=len)", "", "not support rop_overrides"),
    ],
)
def test_what_is_missing_fails_by_name(text, flags, message, program):
    result = program(text, flags=flags)
    assert result.returncode and message in result.stderr


def test_a_format_applies_to_functions_with_weights(program):
    text = """
W, x = theano.shared(np.float32([[1.001]]), "W"), T.matrix()
print(theano.function([x], T.dot(x, W))([[1]])[0, 0], (x * 1.5).eval({x: [[1]]})[0, 0])
"""
    result = program(text, "--format", "bfloat16")
    assert result.stdout == "1.0 1.5\n" and "W.weight" in result.stderr
    result = program(text, "--recipe", "bfloat16")
    assert result.stdout == "1.0 1.5\n" and "W.forward.b" in result.stderr


def test_importing_symfx_shadows_nothing(tmp_path):
    (tmp_path / "theano.py").write_text("real = True")
    assert (
        output_of("-c", "import symfx.compat, theano; print(theano.real)", cwd=tmp_path) == "True\n"
    )


@pytest.mark.parametrize("options", [[], ["--format", "dfxp"]], ids=["float32", "dfxp"])
@pytest.mark.slow
def test_keras_fits_and_evaluates(options, tmp_path):
    if importlib.util.find_spec("keras") is None:
        pytest.skip("it needs Keras 2.3.1, as `make test-all` has it")
    settings = dict(KERAS_BACKEND="theano", KERAS_HOME=str(tmp_path))
    result = python("-m", "symfx.compat", *options, PROGRAMS / "keras_networks.py", **settings)
    assert result.returncode == 0, result.stderr
    assert min(json.loads(result.stdout).values()) > 0.9
    assert ("weight" in result.stderr) == bool(options)


@pytest.fixture
def lasagne():
    if (spec := importlib.util.find_spec("lasagne")) is None:
        pytest.skip("it needs Lasagne 0.1's source on PYTHONPATH, as `make test-all` has it")
    return spec.submodule_search_locations[0]


def test_lasagnes_own_suite(lasagne, tmp_path):
    if not os.path.isdir(tests := f"{lasagne}/tests"):
        pytest.skip("an installed Lasagne has no tests; put its source on PYTHONPATH")
    options = "-q", "-c", "/dev/null", "-p", "no:cacheprovider", "--confcutdir", tests, tests
    report = output_of("-m", "symfx.compat", "-m", "pytest", *options, cwd=tmp_path)
    assert "485 passed" in report


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--format", "dfxp"]], ids=["float32", "dfxp"])
def test_a_lasagne_convnet_learns(options, lasagne):
    script = ROOT / "examples" / "lasagne_convnet.py"
    printed = output_of(
        "-m", "symfx.compat", *options, script, SAMPLE, 1, THEANO_FLAGS="floatX=float32"
    )
    assert float(re.findall(r"([\d.]+)%", printed)[-1]) < 15
