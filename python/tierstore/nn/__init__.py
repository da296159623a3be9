"""PyTorch modules whose weights live in a store and are leased around their use.

`_pretrained` and `_attach` find a recipe for each parameter (`_convert`), with the help of the model's
library (`_adapters`). `_bind` then hands the module to `_runtime`, which leases the weights around each call.
"""

from ._attach import attach
from ._pretrained import from_pretrained
from ._runtime.handle import Handle

__all__ = ["Handle", "attach", "from_pretrained"]
