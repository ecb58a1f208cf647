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

CLASSES = 100
WORDS_PER_CLASS = 100
WORDS = CLASSES * WORDS_PER_CLASS
WIDTH = 32
STEPS = 1500
BATCH = 128

rng = np.random.default_rng(0)
successor = rng.permutation(WORDS)
frequency = np.arange(1, WORDS + 1) ** -1.5

word = T.lvector("word")
following = T.lvector("following")


def pairs():
    """Draw a batch of words, and those that follow them. One in ten takes another's successor."""
    words = rng.choice(WORDS, BATCH, p=frequency / frequency.sum())
    is_usual = rng.random(BATCH) < 0.9
    usual = successor[words]
    return words, np.where(is_usual, usual, rng.permutation(usual))


def report(name, scores, precision):
    """Print how often the word with the highest score is not the next one."""
    guess = sx.function([word], scores.argmax(axis=1), precision=precision)
    batches = [pairs() for _ in range(20)]
    wrong = np.mean([guess(words) != targets for words, targets in batches])
    print(f"{name}: {wrong:.1%} of the next words are guessed wrongly")


def hierarchical(precision):
    """Train a model that chooses a class of words first, and then a word within it."""
    shapes = {
        "table": (WORDS, WIDTH),
        "W1": (WIDTH, CLASSES),
        "b1": (CLASSES,),
        "W2": (CLASSES, WIDTH, WORDS_PER_CLASS),
        "b2": (CLASSES, WORDS_PER_CLASS),
    }
    params = weights(shapes)
    table, W1, b1, W2, b2 = params
    H = T.tanh(table[word])

    def probabilities(target=None):
        return T.nnet.h_softmax(H, BATCH, WORDS, CLASSES, WORDS_PER_CLASS, W1, b1, W2, b2, target)

    loss = -T.log(probabilities(following)).mean()
    updates = optim.adam(loss, params, learning_rate=0.01)
    train = sx.function([word, following], loss, updates, precision=precision)

    for _ in range(STEPS):
        train(*pairs())
    report("hierarchical softmax", probabilities(), precision)


def sparse_target(precision):
    """Train a model on the squared error against one-hot targets, with factored output weights."""
    (table,) = weights({"table": (WORDS, WIDTH)}, scale=0.2)
    output = nn.FactoredOutput(np.zeros((WORDS, WIDTH), "float32"))
    H = T.tanh(table[word])

    loss, grad_H, updates = output.step(H, following[:, None], T.ones((BATCH, 1)), lr=0.002)
    grads = sx.grad(None, [table], known_grads={H: grad_H})
    updates |= optim.sgd(grads, [table], learning_rate=0.01)
    train = sx.function([word, following], loss, updates, precision=precision)
    restart = sx.function([], updates=output.restart())

    for step in range(1, STEPS + 1):
        train(*pairs())
        if step % 10 == 0:
            restart()
    report("sparse target", H @ output.weights().T, precision)


hierarchical(precision_named(*sys.argv[1:]))
sparse_target(precision_named(*sys.argv[1:]))
