"""Reading a message as the model does, with the content of its text files."""

from __future__ import annotations

from enfold import File, Image, Message


def split_text(message: Message) -> tuple[str, list[Image | File]]:
    """All of a message's text, that of its text files included, and the parts that are not text."""
    if isinstance(message.content, str):
        return message.content, []
    texts: list[str] = []
    others: list[Image | File] = []
    for part in message.content:
        if isinstance(part, str):
            texts.append(part)
        elif isinstance(part, File) and (text := part.text) is not None:
            texts.append(f"[The file {part.name}:]\n{text}" if part.name else text)
        else:
            others.append(part)
    return "\n".join(texts), others
