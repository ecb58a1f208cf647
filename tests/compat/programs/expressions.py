"""Prints the dtype and the value of many expressions, as JSON.

expressions.json is what Theano 1.0.5 printed, with Python 3.7, NumPy 1.18.5 and
THEANO_FLAGS=cxx=,optimizer_excluding=AbstractConvCheck.
"""

import json
import sys

import numpy as np
import theano
import theano.tensor as T
from theano import OpFromGraph, grad
from theano.tensor import nlinalg, nnet, slinalg, xlogx
from theano.tensor.nnet import abstract_conv, bn, neighbours
from theano.tensor.signal import pool


def wave(*shape):
    return np.sin(1.7 * np.arange(1, np.prod(shape) + 1) ** 1.3).reshape(shape)


f = theano.shared(np.float32([0.1, -2.5, 3]))
d = theano.shared(np.array([0.3, -1.5, 2.0]))
i = theano.shared(np.array([2, 0, 1]))
m = theano.shared(wave(3, 3))
image = theano.shared(wave(1, 2, 4, 5))
spd = T.dot(m, m.T) + T.eye(3)
a, b = T.dvector(), T.dvector()


def slope(y, x):
    """The gradient of a sum in which every element has a weight of its own."""
    return grad((y.flatten() * T.cos(T.arange(y.size))).sum(), x)


class Doubling(OpFromGraph):
    def L_op(self, inputs, outputs, grads):
        return [2 * grads[0]]


class Reversing(theano.compile.ViewOp):
    def L_op(self, inputs, outputs, grads):
        return [-grads[0] * outputs[0]]


class Sign(theano.scalar.UnaryScalarOp):
    def impl(self, x):
        return 1.0 if x >= 0 else -1.0

    def L_op(self, inputs, outputs, grads):
        return [grads[0] * theano.scalar.exp(outputs[0])]


def overridden(**options):
    return slope(OpFromGraph([a, b], [T.round(a) * b], **options)(d, d * d), d)


def added_in_place():
    array = np.ones(3)
    array += d
    return array


def copied():
    total, other = theano.shared(1.0), theano.shared(10.0)
    step = theano.function([a], total + a, updates={total: total + a.sum()})
    results = step.copy(swap={total: other})([2]), step([5]), total.get_value(), other.get_value()
    return T.as_tensor(np.concatenate([np.ravel(x) for x in results]))


def walked():
    graph, y = theano.gof.graph, T.exp(a) * b
    counts = graph.ancestors([y]), graph.io_toposort([a, b], [y]), graph.orphans([a], [y])
    return T.as_tensor([len(x) for x in counts])


EXPRESSIONS = [
    # Python floats
    "T.sqrt(2.)", "T.exp(0.1)", "T.alloc(0., 2)", "T.alloc(0.1, 2)", "T.cast(0.1, 'float64')",
    "f > 0.1", "T.eq(f, 0.1)", "T.le(0.1, f)", "0.1 < f", "f * [1., 2, 3]", "T.as_tensor([0.5])",
    "T.switch(f > 0, 0.1, f)", "nnet.relu(f, 0.1)", "nnet.relu(i)",
    "nnet.sigmoid(0.5)", "T.clip(f, -0.1, 0.1)", "T.mean(0.5)", "f ** 0.5 > 1",
    # Gradients
    "slope(Doubling([a], [T.round(a)])(d), d)", "slope(Reversing()(d), d)",
    "slope(T.Elemwise(Sign(theano.scalar.same_out))(d), d)", "overridden()",
    "overridden(grad_overrides=lambda xs, gs: [gs[0], gs[0] * xs[0]])",
    "overridden(grad_overrides=[lambda xs, gs: 3 * gs[0], 'default'])",
    "overridden(lop_overrides=lambda xs, ys, gs: [gs[0] * ys[0], gs[0]])",
    "slope(i * d, i)", "grad(d.sum(), d, None, 'raise', False)",
    "slope(T.dot(i, m), i)", "slope(T.outer(i, d), i)", "slope(theano.gradient.GradClip(-0.1, 0.6)(d), d)",
    "slope(theano.gradient.GradScale(2)(d), d)",
    # Argument forms
    "T.arange(0, 1, 0.25)", "T.fill(d, 0.5)", "T.inv(2)", "T.floor(i)", "T.round(0.5)", "T.largest(d, f, i)",
    "T.as_tensor(d.type.clone('float32').filter([1, 2]))", "T.ceil_intdiv(i, 2)", "T.Sum(axis=0)(m)",
    "T.DimShuffle((False, False), (1, 'x', 0))(m)", "pool.Pool(True)(image, (2, 2))",
    "slinalg.solve_lower_triangular(m, d)", "T.as_tensor(int(T.tanh(d).owner.op == T.tanh))",
    "np.sqrt(abs(d))", "np.exp(f)", "np.ones(3) * f", "np.float32(2) * f", "np.zeros(3) < d",
    "added_in_place()", "d.tanh()", "m[[slice(1, None), slice(None, 2)]]", "m.var(0, 1, corrected=True)",
    "m.std(1, corrected=True)", "T.mean(m, 0, None, False, True)", "T.inc_subtensor(d[:1], 5, False, True)",
    "T.zeros_like(d, opt=True)", "nnet.softmax(c=m)", "copied()", "walked()",
    "abstract_conv.conv2d(image, wave(1, 2, 2, 2), None, None, 'valid', (1, 1), False, (2, 1))",
    # Names
    "xlogx.xlogx(i * 1.5)", "xlogx.xlogy0(i, abs(d) * i)", "T.mgrid[0:2, 1:6:2][1]", "T.ogrid[0:2, 0:3][0]",
    "T.choose(i, m)", "T.round_half_away_from_zero(f)", "T.as_tensor(T.constant(3).value)",
    "T.as_tensor(T.get_scalar_constant_value(T.alloc(2.5, 2)))",
    "neighbours.images2neibs(image, (2, 2), (1, 3))", "slope(neighbours.images2neibs(image, (2, 5)), image)",
    "neighbours.images2neibs(image, (3, 2), mode='ignore_borders')",
    "neighbours.images2neibs(image, (3, 3), (2, 2), 'wrap_centered')",
    "neighbours.images2neibs(image, (3, 3), (1, 2), 'half')", "neighbours.images2neibs(image, (2, 2), (2, 1), 'full')",
    "neighbours.neibs2images(neighbours.images2neibs(image, (2, 5)), (2, 5), image.shape)",
    "abstract_conv.bilinear_upsampling(image[:, :1, :2, :3], 2)",
    "abstract_conv.bilinear_upsampling(image[:, :, :2, :2], 3)",
    "T.as_tensor(abstract_conv.get_conv_output_shape((1, 2, 9, 8), (3, 2, 3, 2), 'half', (2, 1), (2, 1)))",
    "nnet.separable_conv2d(image, wave(4, 1, 2, 2), wave(1, 4, 1, 1), 2)",
    "pool.max_pool_2d_same_size(image, (2, 2))", "bn.batch_normalization(m, d, d, d * 2, abs(d))",
    "nnet.sigmoid_binary_crossentropy(d, i / 2)", "nnet.crossentropy_softmax_1hot(m, i)[0]",
    "nnet.crossentropy_categorical_1hot(nnet.softmax(m), i)", "nnet.softmax_with_bias(m, d)",
    "nnet.ultra_fast_sigmoid(d * 3)",
    "nlinalg.matrix_inverse(m)", "slope(nlinalg.matrix_inverse(m), m)", "nlinalg.det(m)", "slope(nlinalg.det(m), m)",
    "nlinalg.eigh(spd)[0]", "slope(nlinalg.eigh(spd)[0], m)", "slope(nlinalg.eigh(spd)[1] ** 2, m)",
    "nlinalg.pinv(m[:2])", "nlinalg.svd(m)[1]", "abs(nlinalg.qr(m)[1])", "nlinalg.trace(m)",
    "nlinalg.matrix_power(m, 3)", "nlinalg.norm(m, 'fro')", "nlinalg.norm(d, 1)",
    "slinalg.cholesky(spd)", "slope(slinalg.cholesky(spd), m)", "slinalg.kron(m[:2], m[:1])",
]  # fmt: skip

MODULES = nlinalg, nnet, slinalg, xlogx, abstract_conv, bn, neighbours, pool
"""These are used only within the strings."""

if __name__ == "__main__":
    found = {}
    for text in EXPRESSIONS:
        print(text, file=sys.stderr)
        value = np.asarray(eval(text).eval())
        numbers = [float(f"{x:.9g}") for x in value.ravel()]
        found[text] = [value.dtype.name, value.shape, numbers]
    print("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in found.items()) + "\n}")
