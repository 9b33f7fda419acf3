"""A MkDocs hook that brings the files which the manual links to, outside docs/, into the site.

A link is written as a path in the repository, so that it works on a forge. Here, each file that
one leads to becomes a page, and the link is pointed at that page. The README is the home page.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
README = ROOT / "README.md"
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[)#])")

sources = {}  # for each page of the site, its file in the repository


def linked_file(source, link):
    """The file that a link leads to. That of a folder is its README."""
    path = (source.parent / link).resolve()
    path = path / "README.md" if path.is_dir() else path
    if not path.is_file():
        raise PluginError(f"{source.relative_to(ROOT)} links to {link}, which does not exist")
    return path


def place_in_site(path):
    if path == README:
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return path.relative_to(ROOT).as_posix() + ("" if path.suffix == ".md" else ".md")


def as_markdown(path):
    text = path.read_text("utf-8")
    if path.suffix == ".md":
        return text
    return f"# {path.relative_to(ROOT).as_posix()}\n\n````{path.suffix[1:] or 'text'}\n{text}````\n"


def on_files(files, config):
    sources.clear()
    waiting = [README, *(DOCS / page.src_uri for page in files.documentation_pages())]
    while waiting:
        path = waiting.pop()
        place = place_in_site(path)
        if place in sources:
            continue
        sources[place] = path
        if not path.is_relative_to(DOCS):
            text, unlisted = as_markdown(path), InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, place, content=text, inclusion=unlisted))
        if path.suffix == ".md":
            waiting += [linked_file(path, link) for link in LINK.findall(path.read_text("utf-8"))]


def on_page_markdown(markdown, page, **_):
    place = page.file.src_uri
    if sources[place].suffix != ".md":
        return markdown

    def within_site(link):
        target = place_in_site(linked_file(sources[place], link[0]))
        return posixpath.relpath(target, posixpath.dirname(place) or ".")

    # A forge needs `\|` for a bar in a table's code, where Python-Markdown would show both marks.
    markdown = re.sub(r"`[^`\n]*`", lambda code: code[0].replace(r"\|", "|"), markdown)
    return LINK.sub(within_site, markdown)
