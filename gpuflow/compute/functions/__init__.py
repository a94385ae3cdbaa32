"""What statements can call. Importing a module enters its functions in the table."""

from gpuflow.compute.functions import elementwise, images, indexing, layout, libraries, reductions, selection
from gpuflow.compute.functions.table import FUNCTIONS

__all__ = ["FUNCTIONS", "elementwise", "images", "indexing", "layout", "libraries", "reductions", "selection"]
