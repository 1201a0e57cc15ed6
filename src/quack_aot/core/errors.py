"""The errors that are not a caller's mistake. A wrong call raises ValueError or TypeError."""


class QuackError(RuntimeError):
    """The base of every error in this module."""


class PackError(QuackError):
    """A pack or a table is missing, damaged, or from a newer release."""


class DriverError(QuackError):
    """The CUDA driver is missing or too old, or it refused a call."""


class UnsupportedDeviceError(QuackError):
    """No baked kernel runs on this GPU."""
