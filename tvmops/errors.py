"""The errors that tvmops raises."""

from typing import Any


class Error(Exception):
    """The base of every error that tvmops raises."""


class InvalidArgumentError(Error, ValueError):
    """A wrong shape, type, range, label or mix of devices."""


class UnavailableError(Error, RuntimeError):
    """A missing GPU, compiler or package, or a bundle without the variant or target needed."""


class UnsupportedError(Error, NotImplementedError):
    """A gradient or declaration that tvmops cannot provide."""


class CorruptFileError(Error, ValueError):
    """A damaged or too new bundle or tuning log."""


class GradientError(Error, AssertionError):
    """A wrong gradient. `report` is `check_grad`'s, or None if a reference showed it."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class MismatchError(Error, AssertionError):
    """A value that is further from the exact one than the accuracy limits allow."""


class CallError(InvalidArgumentError, TypeError):
    """A missing or unknown argument, which Python's own functions report as a TypeError."""


class NoGradientError(UnsupportedError):
    """An input whose gradient can be neither derived nor found among those written by hand."""


class MissingPackageError(UnavailableError, ModuleNotFoundError):
    """An optional package that one of our modules needs, so that `except ImportError` works."""


class MissingNameError(UnavailableError, AttributeError):
    """A bundle's operator or a module that is not there, so that hasattr() works."""
