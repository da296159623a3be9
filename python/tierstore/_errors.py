"""The exceptions. Each message gives a cause and a remedy."""


class Error(Exception):
    """The base of all of tierstore's errors."""


class ArgumentError(Error, ValueError):
    """An option, name or slice cannot be right."""


class ClosedError(Error):
    """The store was closed, the model unloaded or the lease released."""


class NotFoundError(Error, LookupError):
    """There is no such group, tensor, published key or path."""


class PathNotFoundError(NotFoundError, FileNotFoundError):
    """There is no such path, model on the hub, or bucket."""


class TooLargeError(Error):
    """The groups can never fit. `needed` is the least budget that works, in bytes."""

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


class BusyError(Error):
    """Waiting for room would deadlock: release a lease and try again."""


class LeasedError(Error):
    """Leases, or tensors exported from them, are in the way."""


class CheckpointError(Error):
    """The files are broken, or are no checkpoint."""


class ChangedError(Error):
    """A file was modified after it was loaded."""


class OriginError(Error):
    """The hub or S3 refused, or could not be reached."""


class DamagedError(Error):
    """Published weights failed a checksum and were removed: publish them again."""


class CacheError(Error):
    """The cache folder is full or cannot be written, or the entry is a newer version's."""


class DeviceError(Error):
    """The device is absent or out of memory, or the stream is capturing a CUDA graph."""


class DisconnectedError(Error):
    """There is no server, or it has gone. Leases stay valid: close the store, and connect again."""


class DeviceLostError(DeviceError):
    """The device can do no more work: close the store and restart the process."""


class ForkError(Error):
    """The process was forked after the library was loaded."""


class UnsupportedError(Error):
    """tierstore does not do what was asked."""
