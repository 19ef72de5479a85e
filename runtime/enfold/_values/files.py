"""Files in messages: their types, and what a model gets in place of one that it cannot take."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterable, Sequence
from os.path import splitext

from ..errors import BadRequestError, RejectedError
from ..messages import File, Image, Message, Part, ToolMessage, UserMessage

Supports = Callable[[File], bool]

PDF = "application/pdf"
_OFFICE = "application/vnd.openxmlformats-officedocument"
EXTENSIONS = {
    PDF: "pdf",
    "application/msword": "doc",
    f"{_OFFICE}.wordprocessingml.document": "docx",
    "application/vnd.ms-excel": "xls",
    f"{_OFFICE}.spreadsheetml.sheet": "xlsx",
    "application/vnd.ms-powerpoint": "ppt",
    f"{_OFFICE}.presentationml.presentation": "pptx",
    "application/vnd.oasis.opendocument.text": "odt",
    "application/rtf": "rtf",
}
"""The types of document that some provider takes."""

_TYPES = {f".{extension}": kind for kind, extension in EXTENSIONS.items()} | {
    ".md": "text/markdown",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}


def bare_type(file: File) -> str:
    """The media type without parameters such as the charset."""
    return file.media_type.partition(";")[0].strip()


def data_url(file: File) -> str:
    return f"data:{file.media_type.replace(' ', '')};base64,{file.base64}"


def wire_filename(file: File) -> str:
    """OpenAI needs a name for each file, and tells the format by its extension."""
    name, extension = file.name or "document", EXTENSIONS.get(bare_type(file))
    if extension is None or name.lower().endswith(f".{extension}"):
        return name
    return f"{name}.{extension}"


def from_base64(data: str, media_type: str | None, name: str | None) -> File | Image:
    """A part from base64 text or a `data:` URL. The name's extension stands in for a missing type.

    Other protocols may send an image as a file. It becomes an `Image`.
    """
    import mimetypes
    from urllib.parse import unquote_to_bytes

    is_base64 = True
    if data.startswith("data:"):
        header, _, data = data.removeprefix("data:").partition(",")
        is_base64, media_type = header.endswith(";base64"), header.removesuffix(";base64")
    kind, *parameters = (word.strip().lower() for word in (media_type or "").split(";"))
    if kind in ("", "application/octet-stream"):
        extension = splitext(name or "")[1].lower()
        kind = _TYPES.get(extension) or mimetypes.types_map.get(extension) or kind
    if not kind:
        raise ValueError(
            "A file needs a media type. Give its data as 'data:application/pdf;base64,...'."
        )
    try:
        if is_base64:
            content = base64.b64decode("".join(data.split()), validate=True)
        else:
            content = unquote_to_bytes(data)
    except ValueError:
        raise ValueError("The data of a file is not valid base64. Encode it again.") from None
    # Other parameters are dropped, because they would be stored without passing the guards.
    charset = [one for one in parameters if one.startswith("charset=")]
    file = File(content, "; ".join([kind, *charset[:1]]), name or "")
    if kind.startswith("image/") and file.text is None:
        return Image.from_bytes(content, kind)
    return file


def has_files(messages: Iterable[Message]) -> bool:
    for message in messages:
        if not isinstance(content := message.content, str) and File in map(type, content):
            return True
    return False


def check_input(messages: Iterable[Message], supports: Supports) -> None:
    """Refuse new messages that have a file which the model can take in no form."""
    for message in messages:
        if unreadable := _unreadable(message, supports):
            raise RejectedError(_refusal(unreadable[0]), status=422)


def checked_result(result: ToolMessage, supports: Supports) -> ToolMessage:
    """The result, or an error result with a note for each file that the model cannot take."""
    if not (unreadable := _unreadable(result, supports)):
        return result
    parts = [_note(p) if isinstance(p, File) and p in unreadable else p for p in result.content]
    return result.replace(content=joined(["The call did run.", *parts]), is_error=True)


def with_readable_files(messages: list[Message], supports: Supports) -> list[Message]:
    """The history as one model gets it: a file that it does not take is its text, or a note.

    A note is only for a file that another model was given earlier. If the newest message brings
    such a file, the call fails, so that a fallback can move on to a model that reads it.
    """
    readable = messages
    for at, message in enumerate(messages):
        if isinstance(content := message.content, str):
            continue
        parts = tuple(
            _stand_in(part) if isinstance(part, File) and not supports(part) else part
            for part in content
        )
        if parts == content:
            continue
        is_question = at == len(messages) - 1 and isinstance(message, UserMessage)
        if is_question and (unreadable := _unreadable(message, supports)):
            raise BadRequestError(_refusal(unreadable[0]))
        if readable is messages:
            readable = [*messages]
        readable[at] = message.replace(content=joined(parts))
    return readable


def without_files(message: Message) -> Message:
    """The message with a note in place of each file, for when a provider has refused it."""
    if not has_files([message]):
        return message
    parts = [_note(part) if isinstance(part, File) else part for part in message.content]
    return message.replace(content=joined(parts))


def _unreadable(message: Message, supports: Supports) -> Sequence[File]:
    if isinstance(message.content, str):
        return ()
    files = (part for part in message.content if isinstance(part, File))
    return [file for file in files if not supports(file) and file.text is None]


def joined(parts: Sequence[Part]) -> str | Sequence[Part]:
    """Text alone becomes one string, since servers of text models may refuse a list."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _stand_in(file: File) -> str:
    if (text := file.text) is None:
        return _note(file)
    return f"[Start of {described(file)}]\n{text}\n[End of the file]"


def described(file: File) -> str:
    name = f" {file.name[:200]!r}" if file.name else ""
    return f"the file{name} ({bare_type(file)})"


def _note(file: File) -> str:
    return f"[The model cannot read {described(file)}, so it is left out.]"


def _refusal(file: File) -> str:
    kind = bare_type(file)[:100]
    remedy = "Send its text, or convert it to a type that the model takes."
    if kind.startswith("image/"):
        remedy = "Send it as an Image."
    elif kind.startswith("text/"):
        remedy = "It is not valid in its charset. Send UTF-8, or add the right '; charset=NAME'."
    return f"The model cannot read this file of the type {kind}. {remedy}"
