"""What statements can call. Importing a module enters its functions in the table."""

from gpuflow.compute.functions import (
    arranging,
    elementwise,
    formulas,
    images,
    indexing,
    layout,
    libraries,
    making,
    reductions,
    selection,
)
from gpuflow.compute.functions.table import FUNCTIONS

__all__ = [
    "FUNCTIONS", "arranging", "elementwise", "formulas", "images", "indexing", "layout", "libraries",
    "making", "reductions", "selection",
]  # fmt: skip
