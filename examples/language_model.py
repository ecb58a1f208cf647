"""Predict the next of 10,000 words without computing 10,000 outputs: language_model.py [FORMAT].

In this made-up language each word has one usual successor. One model has a hierarchical softmax,
and the other the exact update for a sparse target.
"""

import sys

import numpy as np
from digits import precision_named, weights

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim

WORDS, WIDTH, BATCH, STEPS = 10_000, 32, 128, 1500
rng = np.random.default_rng(0)
successor, frequency = rng.permutation(WORDS), np.arange(1, WORDS + 1) ** -1.5
word, following = T.lvector("word"), T.lvector("following")


def pairs():
    words = rng.choice(WORDS, BATCH, p=frequency / frequency.sum())
    return words, np.where(
        rng.random(BATCH) < 0.9, successor[words], rng.permutation(successor[words])
    )


def report(name, scores, precision):
    guess = sx.function([word], scores.argmax(1), precision=precision)
    wrong = np.mean([guess(words) != targets for words, targets in (pairs() for _ in range(20))])
    print(f"{name}: {wrong:.1%} of the next words are guessed wrongly")


def hierarchical(precision):
    shapes = dict(W1=(WIDTH, 100), b1=(100,), W2=(100, WIDTH, 100), b2=(100, 100))
    table, *levels = params = weights(dict(table=(WORDS, WIDTH)) | shapes)
    arguments = T.tanh(table[word]), BATCH, WORDS, 100, 100, *levels
    loss = -T.log(T.nnet.h_softmax(*arguments, following)).mean()
    train = sx.function(
        [word, following], loss, optim.adam(loss, params, 0.01), precision=precision
    )
    for _ in range(STEPS):
        train(*pairs())
    report("hierarchical softmax", T.nnet.h_softmax(*arguments), precision)


def sparse_target(precision):
    (table,) = weights(dict(table=(WORDS, WIDTH)), 0.2)
    output, H = nn.FactoredOutput(np.zeros((WORDS, WIDTH), "float32")), T.tanh(table[word])
    loss, grad_H, updates = output.step(H, following[:, None], T.ones((BATCH, 1)), 0.002)
    updates |= optim.sgd(sx.grad(None, [table], known_grads={H: grad_H}), [table], 0.01)
    train = sx.function([word, following], loss, updates, precision=precision)
    restart = sx.function([], updates=output.restart())
    for step in range(STEPS):
        train(*pairs())
        if step % 10 == 9:
            restart()
    report("sparse target", H @ output.weights().T, precision)


hierarchical(precision_named(*sys.argv[1:]))
sparse_target(precision_named(*sys.argv[1:]))
