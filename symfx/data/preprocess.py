"""The paper's preprocessing of colour images. Each function yields float32 chunks, in order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from symfx.data.dataset import Dataset
from symfx.util.dtypes import Array

VERSION = 1  # of everything that decides a cached array: raise it with any change to them


def _normalised(images: Array, norm: float, step: int, doing: str) -> Iterator[Array]:
    """Flat float64 chunks, each image with mean 0 and Euclidean `norm`. A constant one stays 0."""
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
    count, size = data.test.start, data.inputs[0].size
    mean, moment = np.zeros(size), np.zeros((size, size))
    for rows in _normalised(data.inputs[:count], 55, 2048, "fitting ZCA"):
        mean += rows.sum(axis=0) / count
        moment += rows.T @ rows
    variances, axes = np.linalg.eigh(moment / count - np.outer(mean, mean))
    axes *= (variances + 0.1) ** -0.25
    matrix = (axes @ axes.T).astype("float32")
    for rows in _normalised(data.inputs, 55, 2048, "whitening"):
        yield (rows - mean).astype("float32") @ matrix


def normalise_locally(data: Dataset) -> Iterator[Array]:
    """Contrast normalisation to norm 1, then `(x - G*x) / max(d, mean of d, 1e-4)` in each channel.

    `d = sqrt(G*x²)`, and `G` is a 7x7 Gaussian of σ = 2 that sums to 1, with zero padding.
    """
    side = data.inputs.shape[-1]
    # G is separable, so G*x is B x B for a banded matrix B, which BLAS applies faster than a filter.
    distance = np.abs(np.subtract.outer(np.arange(side), np.arange(side)))
    band = np.exp(-(distance**2) / 8) * (distance <= 3) / np.exp(-(np.arange(-3, 4) ** 2) / 8).sum()
    for rows in _normalised(data.inputs, 1, 32, "normalising contrast"):
        x = rows.reshape(-1, side, side)
        spread = np.sqrt(band @ (x * x) @ band)
        floor = np.maximum(spread.mean(axis=(1, 2), keepdims=True), 1e-4)
        yield (
            ((x - band @ x @ band) / np.maximum(spread, floor))
            .astype("float32")
            .reshape(rows.shape)
        )
