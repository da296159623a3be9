"""vLLM's `--load-format tierstore`.

`_loader` lets vLLM build the model. If the store is to hold its weights, `_layers` takes each layer's memory away as it
is built, `_writes` notes what vLLM's loading would write there, and `_publishing` then fills, processes and publishes
one layer at a time. `_placement` points the layers at the store's memory, and `_turns` takes a step at each.
"""


def register() -> None:
    """The entry point, which vLLM calls in each process. Workers fork, so it must not load our library."""
    from . import _plugin

    _plugin.register()
