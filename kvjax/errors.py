"""Every error that kvjax raises on purpose."""


class KVJaxError(Exception):
    """Base class of kvjax's errors. The operation that raised one changed nothing."""


class InvalidArgumentError(KVJaxError, ValueError):
    """An argument has the wrong type, shape, dtype or range."""


class ConfigError(KVJaxError, ValueError):
    """A model config cannot be read, or has structure that kvjax does not understand."""


class PlanError(KVJaxError, ValueError):
    """No memory plan satisfies the budget and options."""


class UnsupportedError(KVJaxError, NotImplementedError):
    """A back end, platform or combination of features cannot do what was asked."""


class SequenceError(KVJaxError, ValueError):
    """A sequence or step is foreign, released, or in the wrong state for the operation."""


class OutOfStepError(KVJaxError, RuntimeError):
    """A cache does not hold what its manager takes it to hold."""


class AuditError(KVJaxError):
    """A page is lost or doubly owned."""


class CapacityError(KVJaxError):
    """Something is full for now; the same call can succeed after a release."""


class OutOfPagesError(CapacityError):
    """A pool cannot supply the pages that were asked for."""

    def __init__(self, message: str, shortfall: int = 0, group: str = "") -> None:
        super().__init__(message)
        self.shortfall = shortfall
        """How many more pages were needed than are free or evictable."""
        self.group = group


class TooManySequencesError(CapacityError):
    """All `max_running_requests` rows of the request table are in use."""


class StorageError(KVJaxError):
    """A store cannot be reached or used, or a stored value is not what it should be."""


class ConcurrentUseError(KVJaxError, RuntimeError):
    """Two threads are inside an object that allows one at a time."""


class InterruptedCallError(KVJaxError, RuntimeError):
    """An earlier call was interrupted half way. `CacheManager.reset` mends the manager."""


class LeaseError(KVJaxError, RuntimeError):
    """Memory is used by a framework that has given it up, or is still held when it should be."""
