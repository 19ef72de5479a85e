"""An async agent runtime whose middleware are async generators.

The names, listed in `_public`, are imported when the first one is used.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False  # type checkers know this name, and importing `typing` is slow

if TYPE_CHECKING:
    from ._blocking import BlockingAgent as BlockingAgent
    from ._public import *  # noqa: F403
    from .actors import Actors as Actors
    from .batch import BatchInput as BatchInput
else:
    _ELSEWHERE = {"Actors": "actors", "BatchInput": "batch", "BlockingAgent": "_blocking"}
    _MODULES = ("actors", "batch", "langchain", "mcp", "serve", "testing", "threads", "tokens")

    def __getattr__(name):
        from importlib import import_module

        if name in _ELSEWHERE:
            return getattr(import_module(f".{_ELSEWHERE[name]}", __name__), name)
        if name in _MODULES:
            return import_module(f".{name}", __name__)
        if name[0] != "_" or name == "__all__":
            public = import_module("._public", __name__)
            globals().update({each: getattr(public, each) for each in public.__all__})
            globals()["__all__"] = sorted([*public.__all__, *_ELSEWHERE])
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return __getattr__("__all__")
