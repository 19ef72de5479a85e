"""An agent, or a typed async function, behind HTTP routes. Needs the extra `serve`."""

from .._support.extras import needs_extra

with needs_extra("serve"):
    import fastapi as _fastapi  # noqa: F401

from ._app import add_routes, create_app
from ._client_tools import ClientTools
from ._events import EventResponse
from ._policy import Limits

__all__ = ["ClientTools", "EventResponse", "Limits", "add_routes", "create_app"]
