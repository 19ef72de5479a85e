"""What the site takes from the rest of the repository, so that nothing is listed twice.

The navigation is the README's table of pages. The reference has the names in tests/api.txt. Tests
keep both complete.
"""

import json
import os
import re
from collections import defaultdict
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
TOP_PAGES = {
    "index.md": ROOT / "README.md",
    "changelog.md": ROOT / "CHANGELOG.md",
    "contributing.md": ROOT / "CONTRIBUTING.md",
}
# Code is matched too, so that what only looks like a link inside it is left alone.
CODE_OR_LINK = re.compile(
    r"```.*?```|`[^`\n]*`|\[(?P<label>[^][]*)\]\((?!https?:)(?P<path>[^)#]+)(?P<anchor>[^)]*)\)",
    re.DOTALL,
)


def exported_names():
    names = defaultdict(list)
    for path in (ROOT / "tests" / "api.txt").read_text(encoding="utf-8").split():
        module, _, name = path.rpartition(".")
        names[module].append(name)
    return dict(sorted(names.items()))


def reference_page(module, names):
    parts = [f"# {module}", f"Import these names from `{module}`."]
    for name in names:
        options = {
            # The core's messages and requests get members from private base classes.
            "inherited_members": module == "enfold",
            # An error's bases say what catches it. Most other bases are private.
            "show_bases": name.endswith("Error"),
        }
        parts.append(f"::: {module}.{name}\n    options: {json.dumps(options)}")
    return "\n\n".join(parts)


def manual_sections():
    readme = TOP_PAGES["index.md"].read_text(encoding="utf-8")
    for title, links in re.findall(r"^\| (.+?) \| (.*\(docs/.*) \|$", readme, re.MULTILINE):
        yield {title: re.findall(r"\(docs/([\w-]+\.md)\)", links)}


def on_config(config):
    config.nav = [
        {"Home": "index.md"},
        {"Manual": list(manual_sections())},
        {"Reference": [{module: f"reference/{module}.md"} for module in exported_names()]},
        {"Changelog": "changelog.md"},
        {"Contributing": "contributing.md"},
    ]


def on_files(files, config):
    for page, source in TOP_PAGES.items():
        files.append(File.generated(config, page, abs_src_path=str(source)))
    for module, names in exported_names().items():
        content = reference_page(module, names)
        files.append(File.generated(config, f"reference/{module}.md", content=content))


def on_page_markdown(markdown, page, **_):
    """Links are written for the repository. Point each at the same page in the site."""
    source = TOP_PAGES.get(page.file.src_uri, DOCS / page.file.src_uri)
    top_pages = {path: DOCS / name for name, path in TOP_PAGES.items()}

    def relink(match):
        if not match["path"]:
            return match[0]
        target = (source.parent / match["path"]).resolve()
        target = top_pages.get(target, target)
        if not target.is_relative_to(DOCS):  # The site has no copy of the source or the examples.
            return match["label"]
        path = Path(os.path.relpath(target, (DOCS / page.file.src_uri).parent))
        return f"[{match['label']}]({path.as_posix()}{match['anchor']})"

    return CODE_OR_LINK.sub(relink, markdown)
