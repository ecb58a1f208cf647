"""Programs in Python 2, and the parts of pylearn2 that they import."""

import re

import pytest

from symfx.data import SAMPLE

from tools.support import output_of, python

pytest.importorskip("fissix")

PROGRAM = {
    "main.py": """
import cPickle, sys
import numpy as np
import theano
import theano.tensor as T
from pylearn2.datasets.mnist import MNIST
from net import Network

train, test = MNIST("train", one_hot=True, center=True), MNIST("test", center=True)
network = Network(np.random.RandomState(0))
x, y = T.tensor4(), T.matrix()
p = network.predict(x)
cost = T.nnet.categorical_crossentropy(p, y).mean()
step = theano.function([x, y], cost, updates=[(w, w - 0.2 * T.grad(cost, w)) for w in network.weights])
batches = len(train.X) / 50
print "batches:", batches,
print type(batches).__name__
for epoch in xrange(3):
    for i in xrange(batches):
        rows = slice(50 * i, 50 * (i + 1))
        step(train.X[rows].reshape(-1, 1, 28, 28), train.y[rows])
guess = p.argmax(axis=1).eval({x: test.X.reshape(-1, 1, 28, 28)})
print "error: %.1f%%" % (100. * (guess != test.y.ravel()).sum() / len(guess))
""",
    "net/__init__.py": "from model import Network\n",
    "net/model.py": """
import numpy as np
import theano
import theano.tensor as T
import layers

class Network:
\tdef __init__(self, rng):
\t\tside = (28 - 5 + 1) / 4
\t\tshapes = (1, 5, 5, 16), (16 * side ** 2, 10)
\t\tself.weights = map(lambda s: theano.shared(np.cast["float32"](rng.randn(*s) / 20)), shapes)

\tdef predict(self, x):
\t\treturn T.nnet.softmax(T.dot(layers.convolve(x, self.weights[0]).flatten(2), self.weights[1]))
""",
    "net/layers.py": """
from pylearn2.sandbox.cuda_convnet.filter_acts import FilterActs
from pylearn2.sandbox.cuda_convnet.pool import MaxPool
from theano.sandbox.cuda.basic_ops import gpu_contiguous

def convolve(x, w):
    y = FilterActs(stride=1, partial_sum=1)(gpu_contiguous(x.dimshuffle(1, 2, 3, 0)), w)
    return MaxPool(ds=4, stride=4)(y * (y > 0)).dimshuffle(3, 0, 1, 2)
""",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder / "main.py"


def test_a_program_in_several_files_trains(tmp_path):
    main = write(tmp_path, PROGRAM)
    settings = dict(THEANO_FLAGS="floatX=float32", PYLEARN2_DATA_PATH=str(SAMPLE))
    printed = output_of("-m", "symfx.compat", "--python2", main, **settings)
    assert re.match(r"batches: \d+ int\n", printed)
    assert float(re.findall(r"([\d.]+)%", printed)[-1]) < 15
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {str(path.relative_to(tmp_path)): path.read_text() for path in files} == PROGRAM

    result = python("-m", "symfx.compat", main, **settings)
    assert result.returncode and "--python2" in result.stderr.splitlines()[-1]


def test_arithmetic_has_its_old_meaning(tmp_path):
    files = {
        "main.py": "import numpy, new\nn = [7]\nn[0] /= 2\n"
        "print n, -7 / 2, 7 / 2., numpy.arange(4) / 2, round(2.5), new.half\n",
        "new.py": "from __future__ import division\nhalf = 1 / 2\n",
    }
    printed = output_of("-m", "symfx.compat", "--python2", write(tmp_path, files))
    assert printed == "[3] -4 3.5 [0 0 1 1] 3.0 0.5\n"


def test_a_traceback_has_the_original_lines(tmp_path):
    text = "total = reduce(max, [1, 2])\nprint total\nraise ValueError, 'too many'\n"
    result = python("-m", "symfx.compat", "--python2", write(tmp_path, {"main.py": text}))
    assert "main.py\", line 3, in <module>\n    raise ValueError, 'too many'" in result.stderr


def test_cuda_convnets_ops_equal_loops(tmp_path):
    text = """
import numpy as np
from pylearn2.sandbox.cuda_convnet.filter_acts import FilterActs
from pylearn2.sandbox.cuda_convnet.pool import MaxPool
rng = np.random.RandomState(0)
x, w = rng.randn(2, 6, 6, 3), rng.randn(2, 3, 3, 4)
padded = np.pad(x, [(0, 0), (1, 2), (1, 2), (0, 0)])
y, pooled = FilterActs(pad=1, stride=2)(x, w).eval(), MaxPool(3, 2)(x).eval()
assert y.shape == (4, 4, 4, 3) and pooled.shape == (2, 3, 3, 3)
for i, j in np.ndindex(4, 4):
    window = padded[:, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3]
    assert np.allclose(y[:, i, j], np.einsum("crsb,crsf->fb", window, w))
for i, j in np.ndindex(3, 3):
    assert (pooled[:, i, j] == x[:, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3].max(axis=(1, 2))).all()
"""
    output_of("-m", "symfx.compat", write(tmp_path, {"main.py": text}))
