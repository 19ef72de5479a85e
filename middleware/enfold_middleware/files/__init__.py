"""Tools to find, read and change files, which stay inside a root."""

from ._filesystem import Filesystem
from ._search import FileSearch

__all__ = ["FileSearch", "Filesystem"]
