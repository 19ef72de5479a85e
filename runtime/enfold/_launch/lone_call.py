"""A `model.ask` outside any run, which gets a run of its own."""

from __future__ import annotations

from collections.abc import Callable

from .._api.model import BoundModel, Model, dispatch
from .._api.requests import ModelRequest
from .._api.run import Run
from .._run.view import RunView
from ..messages import AssistantMessage
from .runner import PreparedRun, Runner, describe
from .sessions import lifespans

_RUNNER = Runner(())


class LoneCall(PreparedRun):
    def __init__(self, model: Model, make_request: Callable[[Run], ModelRequest]) -> None:
        super().__init__(_RUNNER, describe())
        self._model, self._make_request = model, make_request

    async def _work(self, run: RunView) -> AssistantMessage:
        bound = self._model.lifespans if isinstance(self._model, BoundModel) else ()
        async with lifespans(bound, run.turn.resources) as resources:
            run.turn.use_resources(resources)
            return await dispatch(self._make_request(run))
