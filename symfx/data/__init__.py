"""The paper's data sets, and users' own tables, from the files that people have."""

from symfx.data.dataset import DataError, Dataset
from symfx.data.fetch import SOURCES, default_folder, download
from symfx.data.published import SAMPLE, load
from symfx.data.table import load_table

__all__ = [
    "SAMPLE", "SOURCES", "DataError", "Dataset", "default_folder", "download", "load", "load_table",
]  # fmt: skip
