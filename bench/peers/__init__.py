"""The same work on each runtime.

Each `on_NAME` module has `build(work)`, an async context manager that gives `run()`, which returns
the answer's text; and `LACKS`, which names each option of `Work` that the runtime cannot do.
"""
