"""The middleware: a list in the system prompt, two tools and one state key."""

from __future__ import annotations

import os
from typing import Annotated

from enfold import Middleware, ModelFlow, ModelRequest, Run, Tool, ToolMessage

from .._instructions import with_instructions
from ._folders import Skill, SkillError, find_skills

_PROMPT = """\
You have skills, which are instructions for particular tasks. If one of these fits the task, call \
load_skill with its name before you do anything else, and follow what it says."""
_RELOAD = "These skills are no longer in the conversation. Load one again if you still need it: "

_PAGE = 30_000  # characters of a file in one result
_MOST_FILES_SHOWN = 100


def _union(old: list[str], new: list[str]) -> list[str]:
    return sorted({*old, *new})


class SkillState:
    # The reducer lets two calls of one reply each add a name.
    loaded_skills: Annotated[list[str], _union] = []  # noqa: RUF012 - each run gets a copy


class Skills(Middleware):
    """Offers the Agent Skills in a folder: each is a folder with a `SKILL.md`.

    The model sees their names and descriptions. It gets a skill's instructions with the tool
    `load_skill`, and its other files with `read_skill_file`. The folders are read here, once, and
    a `ValueError` names each skill that cannot be used. Of two skills with one name, the one from
    the later path is offered.
    """

    state_schema = SkillState

    def __init__(
        self,
        path: str | os.PathLike[str],
        *more_paths: str | os.PathLike[str],
        system_prompt: str = _PROMPT,
    ) -> None:
        self._skills = {one.name: one for root in (path, *more_paths) for one in find_skills(root)}
        listing = "".join(f"\n- {one.name}: {one.description}" for one in self._skills.values())
        self._prompt = system_prompt + listing
        # The schema lists the names, so a model cannot misspell one and `_load` need not check.
        names = {"name": {"type": "string", "enum": [*self._skills]}}
        schema = {
            "type": "object",
            "properties": names,
            "required": ["name"],
            "additionalProperties": False,
        }
        # Both tools only read, so after a crash they may simply be called again.
        self.tools = [
            Tool(self._load, name="load_skill", parameters=schema, idempotent=True),
            Tool(self._read_file, name="read_skill_file", idempotent=True),
        ]

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        request = with_instructions(request, self._prompt)
        # The state outlasts the messages, which may have been summarized, trimmed or cleared.
        loaded = [name for name in request.state["loaded_skills"] if name in self._skills]
        if gone := [name for name in loaded if not _is_shown(name, request)]:
            request = with_instructions(request, _RELOAD + ", ".join(gone))
        yield request

    async def _load(self, name: str, run: Run) -> str:
        """Get the instructions of a skill, and the names of its files."""
        skill = self._skills[name]
        run.update(loaded_skills=[name])
        run.cacheable = False  # A cached result would skip that update.
        # Only a model that can run the skill's scripts has a use for the server's paths.
        place = f"Its folder is {skill.folder}" if "shell" in run.tools else ""
        parts = _heading(name), skill.instructions, _list_of_files(skill), place
        return "\n\n".join(filter(None, parts))

    def _read_file(self, name: str, path: str, offset: int = 0) -> str | ToolMessage:
        """Read a text file that belongs to a skill.

        Args:
            name: The skill's name.
            path: The file's path in the skill's folder, such as references/forms.md.
            offset: The character to start at, to read on in a long file.
        """
        if (skill := self._skills.get(name)) is None:
            return ToolMessage("There is no such skill. Give a listed name.", is_error=True)
        try:
            text = skill.read(path)  # This blocks, which a plain `def` may: it runs in a thread.
        except SkillError as error:
            return ToolMessage(f"The file cannot be read: {error}", is_error=True)
        if not 0 <= offset <= len(text):
            return ToolMessage(f"Give an offset from 0 to {len(text)}.", is_error=True)
        if (end := offset + _PAGE) < len(text):
            return f"{text[offset:end]}\n[The file goes on: read with offset={end}.]"
        return text[offset:] or "[There is no more text.]"


def _heading(name: str) -> str:
    return f"[The instructions of the skill {name}:]"


def _is_shown(name: str, request: ModelRequest) -> bool:
    results = (one for one in request.messages if isinstance(one, ToolMessage))
    return any(one.name == "load_skill" and _heading(name) in one.text for one in results)


def _list_of_files(skill: Skill) -> str:
    files = [path for path in skill.files if path.upper() != "SKILL.MD"]
    lines = files[:_MOST_FILES_SHOWN]
    if len(files) > len(lines):
        lines.append(f"and {len(files) - len(lines)} more")
    return "\n".join(["[Its files, for read_skill_file:]", *lines]) if lines else ""
