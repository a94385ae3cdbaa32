"""What statements can call. Importing a module enters its functions in the table."""

from gpuflow.compute.functions import (
    arranging,
    elementwise,
    formulas,
    histograms,
    images,
    indexing,
    layout,
    libraries,
    making,
    masks,
    ndimage,
    order,
    random,
    reductions,
    scans,
    scatter,
    searching,
    selection,
    signal,
    windows,
)
from gpuflow.compute.functions.table import FUNCTIONS

__all__ = [
    "FUNCTIONS", "arranging", "elementwise", "formulas", "histograms", "images", "indexing", "layout",
    "libraries", "making", "masks", "ndimage", "order", "random", "reductions", "scans", "scatter",
    "searching", "selection", "signal", "windows",
]  # fmt: skip
