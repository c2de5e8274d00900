"""Brings files from outside docs/ into the site, so that links written for a git host work in both.

The README is the home page, and a linked source file gets a page that lists it.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
TOP_PAGES = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
LINK_TARGET = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")


def site_path(path: Path) -> str:
    """Where a file of the repository is in the site."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return TOP_PAGES.get(path, f"source/{path.relative_to(ROOT).as_posix()}.md")


def listing(path: Path) -> str:
    """A page that shows a source file."""
    title, text = path.relative_to(ROOT).as_posix(), path.read_text("utf-8")
    return f"---\nsearch:\n  exclude: true\n---\n# `{title}`\n\n````{path.suffix[1:]}\n{text}````\n"


def on_files(files: Files, config: Any) -> Files:
    """Adds the pages from outside docs/, and points every link at its target's place."""

    def add(path: Path, content: str) -> None:
        if not files.get_file_from_path(site_path(path)):
            files.append(File.generated(config, site_path(path), content=content))

    def relink(page: Path, link: str) -> str:
        target = (page.parent / link).resolve()
        if not target.is_file() or not target.is_relative_to(ROOT):
            return link  # MkDocs reports it.
        if not target.is_relative_to(DOCS):
            add(target, listing(target))
        return posixpath.relpath(site_path(target), posixpath.dirname(site_path(page)) or ".")

    for path in TOP_PAGES:
        add(path, path.read_text("utf-8"))
    for path in [*TOP_PAGES, *DOCS.rglob("*.md")]:
        file = files.src_uris[site_path(path)]
        file.content_string = LINK_TARGET.sub(
            lambda match, page=path: relink(page, match[0]),  # type: ignore[misc]
            file.content_string,
        )
    return files
