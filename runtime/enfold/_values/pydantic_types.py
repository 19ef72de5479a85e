"""Types that pydantic describes and checks. It is imported only where a user's type needs it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, get_origin

import msgspec

from .annotations import REQUIRED, WHOLE_KEYS

_LIBRARIES = ("pydantic", "pydantic_core", "annotated_types")
_MOST_PROBLEMS = 5
_OWN_REF = "$enfold-ref"  # pydantic refuses a `$ref` to a definition that it did not make.


def is_pydantic(kind: Any) -> bool:
    """Whether it is a model's class."""
    pydantic = sys.modules.get("pydantic")  # whoever has a model has imported it
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def needs_pydantic(part: Any) -> bool:
    """Whether this type, constraint or default itself, whatever it holds, is pydantic's."""
    if get_origin(part) is Annotated:
        return any(map(needs_pydantic, part.__metadata__))
    cls = get_origin(part) or part
    cls = cls if isinstance(cls, type) else type(cls)
    is_marked = hasattr(cls, "__get_pydantic_core_schema__") or hasattr(cls, "__pydantic_fields__")
    return is_marked or any(base.__module__.partition(".")[0] in _LIBRARIES for base in cls.__mro__)


def read_by(read: Callable[[Any], Any], name: str) -> Any:
    """An annotation that pydantic shows as the definition `name`, and leaves to `read`."""
    from pydantic import PlainValidator, WithJsonSchema

    return Annotated[Any, PlainValidator(read), WithJsonSchema({_OWN_REF: f"#/$defs/{name}"})]


class PydanticField:
    """An annotation, perhaps with a default or a `Field`, in the hands of pydantic.

    `suffix` ends the names in `definitions`. A type that pydantic cannot take is a `TypeError`.
    """

    def __init__(self, hint: Any, default: Any, suffix: str) -> None:
        self._is_v1 = hasattr(hint, "__config__") and hasattr(hint, "parse_obj")
        try:
            import pydantic
        except ImportError:
            raise TypeError(f"{hint!r} needs pydantic, which is not installed") from None
        template = f"#/$defs/{{model}}{suffix}"
        field: Any = (hint, ... if default is REQUIRED else default)
        self._model: Any
        try:
            if self._is_v1:
                import pydantic.v1

                self._model = pydantic.v1.create_model("Field", value=field)
                schema = self._model.schema(ref_template=template)
            else:
                self._model = pydantic.create_model("Field", value=field)
                options: Any = {"ref_template": template, "schema_generator": _schema_generator()}
                schema = self._model.model_json_schema(**options)
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
            raise TypeError(error.message.partition("\n")[0].rstrip(".")) from None
        schema = _with_refs(schema)
        definitions = schema.get("$defs") or schema.get("definitions", {})
        self.definitions = {name + suffix: part for name, part in definitions.items()}
        self._key: str = next(iter(schema["properties"]), "value")
        self.schema: dict[str, Any] = schema["properties"].get(self._key, {})
        self.alias = None if self._key == "value" else self._key
        self.is_required = "required" in schema

    def default(self) -> Any:
        return self._model().value

    def read(self, data: Any, encode: Callable[[Any], bytes]) -> Any:
        # A strict model takes a date or a tuple only from JSON text, and not from plain data.
        text = encode({self._key: data})
        try:
            if self._is_v1:
                return self._model.parse_obj(msgspec.json.decode(text)).value
            return self._model.model_validate_json(text, **_by_name()).value
        except ValueError as error:
            found = error.errors()[:_MOST_PROBLEMS]  # type: ignore[attr-defined]
            problems = ((".".join(map(str, one["loc"][1:])), one["msg"]) for one in found)
            raise ValueError("; ".join(": ".join(filter(None, p)) for p in problems)) from None


def _with_refs(node: Any) -> Any:
    if isinstance(node, dict):
        return {"$ref" if key == _OWN_REF else key: _with_refs(node[key]) for key in node}
    return [*map(_with_refs, node)] if isinstance(node, list) else node


@cache
def _by_name() -> dict[str, bool]:
    """The schema gives a field with an `AliasPath` its own name, so that name must be taken."""
    validate = sys.modules["pydantic"].BaseModel.model_validate_json
    return {"by_name": True} if "by_name" in inspect.signature(validate).parameters else {}


@cache
def _schema_generator() -> type:
    from pydantic import PydanticInvalidForJsonSchema
    from pydantic.json_schema import GenerateJsonSchema
    from pydantic_core import PydanticOmit

    class Generator(GenerateJsonSchema):
        """Describes input, and allows arbitrary types that have a default or a validator."""

        @property
        def mode(self) -> Any:
            return "validation"  # whatever `json_schema_mode_override` says

        def dict_schema(self, schema: Any) -> Any:
            has_int_keys = schema.get("keys_schema", {}).get("type") == "int"
            return super().dict_schema(schema) | (WHOLE_KEYS if has_int_keys else {})

        def default_schema(self, schema: Any) -> Any:
            try:
                return super().default_schema(schema)
            except PydanticInvalidForJsonSchema:
                raise PydanticOmit from None

        def function_before_schema(self, schema: Any) -> Any:
            try:
                return super().function_before_schema(schema)
            except PydanticInvalidForJsonSchema:
                return {}

        def function_plain_schema(self, schema: Any) -> Any:
            try:
                return super().function_plain_schema(schema)
            except PydanticInvalidForJsonSchema:
                return {}

        def emit_warning(self, kind: Any, detail: str) -> None:
            """A default that JSON cannot show is only left out of the schema."""

    return Generator
