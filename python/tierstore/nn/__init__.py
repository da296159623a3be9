"""PyTorch modules whose weights live in a store and are leased around their use.

`_pretrained` and `_attach` find a recipe for each parameter (`_loading`, `_trace`, `_recipe`), and
end in `_bind`. `_origin` converts those that the files do not hold as they are. `_plan` groups the
weights by module. `_streamer` leases them around each call, through `_lender`, and `_swap` shows them
to the modules. Between calls, each is a `_placeholder`.
"""

from ._attach import attach
from ._handle import Handle
from ._pretrained import from_pretrained

__all__ = ["Handle", "attach", "from_pretrained"]
