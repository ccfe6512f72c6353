"""The kinds of failure that nibble explains in words instead of a traceback."""


class InputError(ValueError):
    """Something the user gave is wrong. The message names the cause and the mend."""


class CheckFailed(RuntimeError):
    """A safety check failed, so going on would train on something other than what was asked."""


class Collapsed(CheckFailed):
    """The policy has stopped learning, or its numbers are no longer finite."""
