"""The manual's pages, parsed."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]

_NOT_RUN = re.compile(r"<!-- not run: (\S.*) -->\s*")
_FILE_NAME = re.compile(r"# ([\w/]+\.(?:py|toml))\n")
_HERE_DOCUMENT = re.compile(r"<<(\w+)\n")


@dataclass(frozen=True)
class Block:
    """A fenced example. `not_run` is the reason that the comment above it gives."""

    place: str
    language: str
    text: str
    not_run: str | None

    @property
    def file(self):
        """The file that a comment on its first line names."""
        named = _FILE_NAME.match(self.text)
        return named[1] if named else None

    def commands(self):
        """Each shell command, with the output that stands below it in a `console` block."""
        lines = self.text.splitlines(keepends=True)
        while lines:
            command, shown = lines.pop(0), ""
            if self.language == "console":
                assert command.startswith("$ "), f"{self.place}: {command}"
            while not _is_whole(command):
                command += lines.pop(0)
            while self.language == "console" and lines and not lines[0].startswith("$ "):
                shown += lines.pop(0)
            if command.strip():
                yield command.removeprefix("$ "), shown


def _is_whole(command):
    if document := _HERE_DOCUMENT.search(command):
        return command.endswith(f"\n{document[1]}\n")
    try:
        shlex.split(command, comments=True)
    except ValueError:
        return False
    return not command.endswith("\\\n")


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def _spans(page):
    return [span for token in _tokens(page) for span in token.children or ()]


def blocks(page):
    found, reason = [], None
    for token in _tokens(page):
        if token.type in ("fence", "code_block"):
            found.append(Block(f"{page.name}:{token.map[0] + 1}", token.info, token.content, reason))
        marker = _NOT_RUN.fullmatch(token.content) if token.type == "html_block" else None
        reason = marker[1] if marker else None
    return found


def inline_code(page):
    return [span.content for span in _spans(page) if span.type == "code_inline"]


def links(page):
    return [span.attrs.get("href") or span.attrs["src"] for span in _spans(page) if span.type in ("link_open", "image")]


def anchors(page):
    """As GitHub makes them from headings."""
    tokens = _tokens(page)
    titles = [tokens[place + 1].content for place, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
