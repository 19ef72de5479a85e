"""Choosing a model for each user turn."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Mapping

from enfold import (
    Message,
    Middleware,
    MiddlewareError,
    Model,
    ModelError,
    ModelFlow,
    ModelRequest,
    OutputSchema,
    Run,
)
from enfold.models import resolve_model

from .._calling import maybe_await
from ._common import recent_messages

logger = logging.getLogger("enfold.tooling")

Classifier = Callable[[ModelRequest], Awaitable[str | None] | str | None]

_PROMPT = """\
Decide which route fits the user's latest message. Do not answer the message. Reply in JSON, \
with the name of the route under "route"."""


class ModelRouter(Middleware):
    """Once per user turn, pick one of `choices`, whose model then makes all the turn's replies.

    A choice is a model, or a pair of a model and the criteria for using it. `classifier` is a
    model that reads those, by default the agent's, or a function from the request to a label.
    If the model fails or the function returns None, the route is `default`, or else the agent's
    own model. The label is in the state key "model_route", which is "" for the agent's own.
    """

    def __init__(
        self,
        choices: Mapping[str, Model | str | tuple[Model | str, str]],
        classifier: Model | str | Classifier | None = None,
        *,
        instructions: str = "",
        default: str | None = None,
    ) -> None:
        if not choices or not all(label and isinstance(label, str) for label in choices):
            raise ValueError('choices maps labels to models, as in {"fast": small_model}.')
        if default is not None and default not in choices:
            raise ValueError(f"default is one of {', '.join(choices)}, not {default!r}.")
        pairs = {k: one if isinstance(one, tuple) else (one, "") for k, one in choices.items()}
        self.choices = {label: resolve_model(model) for label, (model, _) in pairs.items()}
        self.classifier = resolve_model(classifier) if isinstance(classifier, str) else classifier
        self.default = default
        self.models = [m for m in (*self.choices.values(), self.classifier) if isinstance(m, Model)]
        routes = "".join(f"\n- {label}: {criteria}" for label, (_, criteria) in pairs.items())
        self._prompt = f"{_PROMPT}\n{instructions}\nRoutes:{routes}"
        route = {"route": {"type": "string", "enum": [*choices]}}
        self._output = OutputSchema({"type": "object", "properties": route, "required": ["route"]})

    def transform_input(self, messages: list[Message], run: Run) -> None:
        run.update(model_route=None)

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        agent = request.run.agent
        if agent is not None and request.model is not agent.model:
            yield request  # a hook further out, such as a fallback, has chosen already
            return
        if (label := request.state.get("model_route")) is None:
            label = await self._classify(request) or self.default or ""
            request.run.update(model_route=label)
        yield request.replace(model=self.choices.get(label, request.model))

    async def _classify(self, request: ModelRequest) -> str | None:
        classifier = self.classifier or request.model
        if isinstance(classifier, Model):
            return await self._ask(classifier, request)
        label = await maybe_await(classifier(request))
        if label is not None and label not in [*self.choices]:
            raise MiddlewareError(
                f"The classifier of {self.name} returned {label!r}. Return None or one of "
                f"{', '.join(self.choices)}."
            )
        return label

    async def _ask(self, model: Model, request: ModelRequest) -> str | None:
        try:
            reply = await model.ask(
                f"Conversation:\n{recent_messages(request.messages)}",
                system_prompt=self._prompt,
                output=self._output,
                purpose="routing",
            )
            bare = reply.content.strip()  # a server that enforces no schema may give just that
            is_label = bare in self.choices and reply.finish_reason != "length"
            label = bare if is_label else self._output.parse(reply)["route"]
        except (ModelError, ValueError) as error:
            logger.warning("%s takes the default route: %s", self.name, type(error).__name__)
            return None
        return str(label)
