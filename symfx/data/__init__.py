"""The paper's data sets, and users' own tables, from the files that people have."""

from pathlib import Path

from symfx.data import mnist
from symfx.data.dataset import DataError, Dataset
from symfx.data.search import find

__all__ = ["SAMPLE", "DataError", "Dataset", "load"]

SAMPLE = Path(__file__).parent / "sample"


def load(name: str, path: Path) -> Dataset:
    return find(path, {"mnist": mnist.FORMS}[name], "MNIST files")[0].read()
