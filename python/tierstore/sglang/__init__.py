"""SGLang's `--load-format tierstore`.

SGLang has no registry of loaders, and parts of it build or ask for its default one by name. So `_plugin` keeps that
loader, which still finds the files and renames the tensors, and hooks only its reading, which `_reading` does.
"""


def register() -> None:
    """The entry point, which SGLang calls in each process. Most load no weights, so it must not load our library."""
    from . import _plugin

    _plugin.register()
