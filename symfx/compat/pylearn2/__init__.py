"""The parts of pylearn2 that the paper's program, BinaryConnect and BinaryNet import."""

from __future__ import annotations

from typing import Any

from symfx.compat.pylearn2 import cuda_convnet, datasets


def modules() -> dict[str, dict[str, Any]]:
    """The contents of each module, by its full name."""
    return {
        "pylearn2": {},
        "pylearn2.datasets": {},
        "pylearn2.datasets.cifar10": {"CIFAR10": datasets.CIFAR10},
        "pylearn2.datasets.dense_design_matrix": {"DenseDesignMatrix": datasets.DenseDesignMatrix},
        "pylearn2.datasets.mnist": {"MNIST": datasets.MNIST},
        "pylearn2.datasets.svhn": {"SVHN": datasets.SVHN},
        "pylearn2.datasets.zca_dataset": {"ZCA_Dataset": datasets.ZCA_Dataset},
        "pylearn2.sandbox": {},
        "pylearn2.sandbox.cuda_convnet": {},
        "pylearn2.sandbox.cuda_convnet.filter_acts": {"FilterActs": cuda_convnet.FilterActs},
        "pylearn2.sandbox.cuda_convnet.pool": {
            "MaxPool": cuda_convnet.MaxPool,
            "max_pool_c01b": cuda_convnet.max_pool_c01b,
        },
        "pylearn2.utils": {},
        "pylearn2.utils.serial": {"load": datasets.load, "preprocess": datasets.preprocess},
        "pylearn2.utils.string_utils": {"preprocess": datasets.preprocess},
    }
