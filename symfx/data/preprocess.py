"""The paper's preprocessing of colour images. Each function yields float32 chunks, in order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from symfx.data.dataset import Dataset
from symfx.util.dtypes import Array

VERSION = 1
"""The version of everything that decides a cached array. Raise it with any change to that."""

ZCA_NORM = 55
ZCA_BIAS = 0.1
ZCA_CHUNK = 2048
"""The number of images that are whitened at a time."""


def _normalised(images: Array, norm: float, step: int, doing: str) -> Iterator[Array]:
    """Yield `step` images at a time, as float64 rows with mean 0 and Euclidean `norm`.

    A constant image becomes 0. `doing` is the title of the progress bar.
    """
    with tqdm(desc=doing, total=len(images), unit=" images", leave=False, disable=None) as progress:
        for start in range(0, len(images), step):
            chunk = images[start : start + step]
            rows = chunk.reshape(len(chunk), -1).astype("float64")
            rows -= rows.mean(axis=1, keepdims=True)
            rows *= norm / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-8)
            yield rows
            progress.update(len(rows))


def whiten(data: Dataset) -> Iterator[Array]:
    """Contrast normalisation to norm 55, then ZCA: `(x - mean) @ (covariance + 0.1 I) ** -0.5`.

    The mean and the covariance are those of the training and validation images.
    """
    count = data.test.start
    size = data.inputs[0].size
    mean = np.zeros(size)
    moment = np.zeros((size, size))
    for rows in _normalised(data.inputs[:count], ZCA_NORM, ZCA_CHUNK, "fitting ZCA"):
        mean += rows.sum(axis=0) / count
        moment += rows.T @ rows
    variances, axes = np.linalg.eigh(moment / count - np.outer(mean, mean))
    axes *= (variances + ZCA_BIAS) ** -0.25
    matrix = (axes @ axes.T).astype("float32")
    for rows in _normalised(data.inputs, ZCA_NORM, ZCA_CHUNK, "whitening"):
        yield (rows - mean).astype("float32") @ matrix


def normalise_locally(data: Dataset) -> Iterator[Array]:
    """Contrast normalisation to norm 1, then `(x - G*x) / max(d, mean of d, 1e-4)` in each channel.

    `d = sqrt(G*x²)`, and `G` is a 7x7 Gaussian of σ = 2 that sums to 1, with zero padding.
    """
    side = data.inputs.shape[-1]
    # G is separable, so G*x is B x B for a banded matrix B, which BLAS applies faster than a filter.
    distance = np.abs(np.subtract.outer(np.arange(side), np.arange(side)))
    total = np.exp(-(np.arange(-3, 4) ** 2) / 8).sum()
    band = np.where(distance <= 3, np.exp(-(distance**2) / 8), 0) / total
    for rows in _normalised(data.inputs, norm=1, step=32, doing="normalising contrast"):
        x = rows.reshape(-1, side, side)
        spread = np.sqrt(band @ (x * x) @ band)
        floor = np.maximum(spread.mean(axis=(1, 2), keepdims=True), 1e-4)
        normalised = (x - band @ x @ band) / np.maximum(spread, floor)
        yield normalised.astype("float32").reshape(rows.shape)
