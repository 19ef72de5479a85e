"""Finding and reading skills, in the format that agentskills.io specifies. All of this blocks."""

from __future__ import annotations

import logging
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

logger = logging.getLogger("enfold.skills")

_MOST_BYTES = 5_000_000
_DEEPEST = 4  # levels of folders that are searched for skills
_FRONT_MATTER = re.compile(r"(\s*)---[ \t]*(\n.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
# A field of free text that has no quotes, with the indented lines that go on from it.
_PROSE = re.compile(
    r"^(?!name:|disable-model-invocation:)([\w-]+:[ \t]+)"
    r"""([^\s"'|>#].*(?:\n +(?![a-z-]+:\s)\S.*)*)""",
    re.MULTILINE,
)
_HAS_HASHTAG = re.compile(r"^description:.* #\w", re.MULTILINE)


class SkillError(Exception):
    """A file cannot be used. The message has no path, so a model may see it."""


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    instructions: str
    folder: Path
    files: tuple[str, ...]

    def read(self, path: str) -> str:
        """A model's path only picks from the listed files, so no spelling leads anywhere else."""
        path = posixpath.normpath(path.replace("\\", "/"))
        if path not in self.files:
            raise SkillError("the skill has no such file. Give a path that load_skill lists.")
        return _read_text(self.folder / path, self.folder)


def find_skills(path: str | os.PathLike[str]) -> list[Skill]:
    """The skills in a folder, or the one that it is. A `ValueError` names all that are unusable."""
    root = Path(path).expanduser().resolve()
    if not root.is_dir():
        raise ValueError(f"{root} is no folder. Give a skill's folder, or one that holds skills.")
    skills: dict[str, Skill] = {}
    problems = []
    for file in _skill_files(root, _DEEPEST):
        try:
            if (skill := _read_skill(file, root)) is None:
                continue
            if (first := skills.setdefault(skill.name, skill)).folder != skill.folder:
                raise SkillError(f"{first.folder} has the name {skill.name!r} too. Rename one.")
        except SkillError as error:
            problems.append(f"\n{file}: {error}")
    if problems:
        raise ValueError(f"These skills cannot be used:{''.join(problems)}")
    if not skills:
        raise ValueError(f"{root} has no skill to offer. A skill is a folder with a SKILL.md.")
    return [*skills.values()]


def _is_skipped(name: str) -> bool:
    """Hidden files, such as .env, may hold secrets. A name must also fit in a line of text."""
    return name.startswith(".") or name in ("node_modules", "__pycache__") or not name.isprintable()


def _skill_files(folder: Path, depth: int) -> Iterator[Path]:
    entries = sorted(entry for entry in folder.iterdir() if not _is_skipped(entry.name))
    # Windows ignores the case of a name, and Notepad may add an extension.
    if found := [one for one in entries if one.name.lower() in ("skill.md", "skill.md.txt")]:
        yield found[0]
    elif depth:
        for entry in filter(Path.is_dir, entries):
            yield from _skill_files(entry, depth - 1)


def _read_skill(file: Path, root: Path) -> Skill | None:
    """None for a skill that only a person is meant to start."""
    folder = file.parent.resolve()
    if not folder.is_relative_to(root):
        raise SkillError(f"its folder is a link out of {root}. Pass {folder} as a further path.")
    if file.suffix.lower() != ".md":
        raise SkillError("its name must be SKILL.md. Rename it.")
    fields, instructions = _parse(_read_text(file, folder))
    if str(fields.get("disable-model-invocation")).lower() == "true":
        return None
    name, description = _line(fields, "name"), _line(fields, "description")
    # Published skills break these rules and work all the same, so they are not refused.
    is_plain = name == name.lower() and all(word.isalnum() for word in name.split("-"))
    if not is_plain or len(name) > 64 or name != file.parent.name:
        rule = "its folder's, of up to 64 lowercase letters, digits and single hyphens"
        logger.warning("%s: the name %r should be %s.", file, name, rule)
    if len(description) > 1024:
        logger.warning("%s: the description should have at most 1024 characters.", file)
    return Skill(name, description, instructions, folder, _files_in(folder))


def _parse(text: str) -> tuple[dict[str, Any], str]:
    """The fields of the front matter, and the text after it."""
    if (found := _FRONT_MATTER.match(text)) is None:
        raise SkillError("it must begin with a name and a description, between two lines of ---.")
    try:
        fields = _load(found[2])
    except yaml.MarkedYAMLError as error:
        line = found[1].count("\n") + (error.problem_mark.line if error.problem_mark else 0) + 1
        raise SkillError(
            f"line {line} is not YAML ({error.problem}). Put quotes around a value that has a "
            "colon, and indent with spaces."
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise SkillError(f"its front matter is not YAML: {error}") from None
    return fields if isinstance(fields, dict) else {}, text[found.end() :].strip()


def _load(front_matter: str) -> Any:
    """People leave out quotes. YAML then refuses `Use when: ...`, and cuts `Post to #general`."""
    if not _HAS_HASHTAG.search(front_matter):
        with suppress(yaml.MarkedYAMLError):
            # This loader builds no objects, and leaves `name: 404` a string.
            return yaml.load(front_matter, yaml.BaseLoader)
    quoted = _PROSE.sub(lambda m: "{}'{}'".format(m[1], m[2].replace("'", "''")), front_matter)
    return yaml.load(quoted, yaml.BaseLoader)


def _line(fields: dict[str, Any], key: str) -> str:
    """A required field on one line, so that it cannot pass for a further entry of the list."""
    if not isinstance(value := fields.get(key), str) or not value.strip():
        raise SkillError(f"its front matter needs a line `{key}: ...`, with text as the value.")
    # JSON, and so YAML, may spell an emoji as two escapes, which the loader leaves apart.
    return " ".join(value.encode("utf-16", "surrogatepass").decode("utf-16", "replace").split())


def _files_in(folder: Path) -> tuple[str, ...]:
    """The paths of the files, those nearest the top first."""
    paths = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _is_skipped(name)]
        files = (Path(parent, name) for name in names if not _is_skipped(name))
        paths += [one.relative_to(folder).as_posix() for one in files if _is_file_in(folder, one)]
    return tuple(sorted(paths, key=lambda path: (path.count("/"), path)))


def _is_file_in(folder: Path, file: Path) -> bool:
    return os.path.isfile(file) and file.resolve().is_relative_to(folder)


def _read_text(file: Path, folder: Path) -> str:
    if not _is_file_in(folder, file):  # It may have become a link since it was listed.
        raise SkillError("it is gone, or is a link out of the skill's folder.")
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise SkillError(f"it is over the limit of {_MOST_BYTES:,} bytes.")
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SkillError(f"{error.strerror}.") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise SkillError("it is not UTF-8 text. If it is text, save it as UTF-8.")
    return text
