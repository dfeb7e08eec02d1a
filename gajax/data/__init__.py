"""Conversion of files, DataFrames and dicts of arrays to tables of validated numbers."""

from gajax.data.experiments import drop_empty_rows, load_experiments
from gajax.data.files import read
from gajax.data.table import Table
from gajax.data.time_axis import infer_sample_interval

__all__ = ["Table", "drop_empty_rows", "infer_sample_interval", "load_experiments", "read"]
