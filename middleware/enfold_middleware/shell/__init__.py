"""A shell for the model, in a sandbox unless told otherwise."""

from ._launch import ShellError
from ._shell import Shell

__all__ = ["Shell", "ShellError"]
