"""PyTorch modules whose weights live in a store and are leased around their use.

Loading finds a recipe for each parameter (`_trace`, `_recipe`) and converts those that the
files do not hold as they are (`_origin`). `_plan` groups the weights by module. `_streamer`
leases them around each call, through `_lender`, and leaves a `_placeholder` in between.
"""

from ._attach import attach
from ._handle import Handle
from ._pretrained import from_pretrained

__all__ = ["Handle", "attach", "from_pretrained"]
