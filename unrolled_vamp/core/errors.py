"""The errors that a user can mend.

Numerical trouble, such as a run that diverges, raises no error. A trace reports it in its flags.
"""


class InputError(ValueError):
    """An argument or a file cannot be used. The message names the cause."""


class OutsideTheory(InputError):
    """State evolution does not describe this network or matrix. The message says why."""
