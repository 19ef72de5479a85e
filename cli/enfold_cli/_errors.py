"""Failures of the command line itself. `main` prints each as one line."""

from enfold import EnfoldError


class CommandError(EnfoldError):
    """The command could not do its job. The exit code is 1."""


class UsageError(CommandError):
    """The command's arguments are wrong. The exit code is 2."""
