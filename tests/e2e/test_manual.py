"""The manual's examples run, its links lead somewhere, and its references are complete.

A page's fenced blocks are followed in order, by tests/manual/reader.py, from the start that scenes.py gives the page:

- `python` runs, and so do the tests that it defines. If its first line is `# features/NAME.py`, it is saved there
  instead, and has to release.
- `pycon` is a doctest. `sh` runs, and `console` has to print what it shows.
- A block that cannot run here has `<!-- not run: REASON -->` above it, and is only parsed.
"""

import ast
import json
import re
import shlex
import tomllib
from contextlib import ExitStack

import pytest
from typer.main import get_command

import fulmen as fm
from fulmen.cli.app import app
from fulmen.platform.settings import Settings
from tests.manual.pages import PAGES, ROOT, anchors, blocks, inline_code, links
from tests.manual.reader import Reader, forget_settings
from tests.manual.scenes import begin_quick_start, set_scene

COMMANDS = get_command(app)


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pytest.fixture(scope="module")
def quick_start(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        forget_settings(monkeypatch)
        yield begin_quick_start(tmp_path_factory.mktemp("manual"))


@pytest.mark.slow
@each_of([page for page in PAGES if any(not block.not_run for block in blocks(page))])
def test_the_examples_run(page, quick_start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as leaving:
        reader = Reader(monkeypatch, leaving)
        set_scene(page, reader, quick_start)
        for block in blocks(page):
            reader.follow(block)
        if reader.has_drafts:
            assert fm.Project(".").release().rejected == {}


def parse(words, *, whole):
    """Reads a `fulmen` command as the command line would, without running it. A mention need not be `whole`."""
    command, rest = COMMANDS, words[1:]
    while True:
        options = {name for option in command.params for name in (*option.opts, *option.secondary_opts)} | {"--help"}
        if not hasattr(command, "commands"):
            break
        while rest and rest[0] in options:
            rest = rest[2:] if rest[0] == "--project" else rest[1:]
        if not rest:
            return
        assert rest[0] in command.commands, words
        command, rest = command.commands[rest[0]], rest[1:]
    assert {word for word in rest if re.fullmatch(r"--?[a-z-]+", word)} <= options, words
    if whole:
        command.make_context(command.name, rest)


@each_of(PAGES)
def test_what_is_not_run_is_still_well_formed(page):
    for block in blocks(page):
        if block.not_run and block.language == "python":
            ast.parse(block.text)
        elif block.not_run:
            for command, _ in block.commands():
                words = shlex.split(command, comments=True)
                if words[0] == "fulmen":
                    parse(words, whole=True)
    for code in inline_code(page):
        if code.startswith("fulmen "):
            parse(shlex.split(code), whole=False)
    text = page.read_text(encoding="utf-8")
    variables = {f"FULMEN_{name.upper()}" for name in Settings.model_fields} | {"FULMEN_TOKEN"}
    assert set(re.findall(r"FULMEN_[A-Z_]+", text)) <= variables
    assert set(re.findall(r"\bfm\.(\w+)", text)) <= {*fm.__all__, "__version__"}


@each_of(PAGES)
def test_every_link_leads_somewhere(page):
    for link in links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert {ROOT / link for link in links(ROOT / "README.md")} >= set(PAGES[1:])


def test_every_setting_stands_in_the_reference_with_its_default():
    rows = re.findall(r"^\| `(\w+)` \| (.+?) \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    stated = [(name, None if cell == "none" else tomllib.loads(f"x = {cell.strip('`')}")["x"]) for name, cell in rows]
    defaults = {name: field.default for name, field in Settings.model_fields.items() if name != "root"}
    assert len(stated) == len(defaults)
    assert dict(stated) == json.loads(json.dumps(defaults, default=str))


def test_every_command_and_option_is_in_the_manual():
    listed = {code.split()[0] for code in inline_code(ROOT / "docs/cli.md")}
    assert set(COMMANDS.commands) <= listed
    commands = [COMMANDS, *COMMANDS.commands.values(), *COMMANDS.commands["token"].commands.values()]
    options = [[*option.opts, *option.secondary_opts] for command in commands for option in command.params]
    mentioned = set(re.findall(r"--[a-z-]+", "".join(page.read_text(encoding="utf-8") for page in PAGES)))
    assert [names for names in options if names[0].startswith("--") and mentioned.isdisjoint(names)] == []


def test_every_operator_is_in_the_reference():
    events = fm.events("events", {"user": int}, time="ts", keys=["user"])
    text = fm.request({"text": str}).text
    owners = [events.all(), text, text.str, fm.now().dt]
    methods = {name for owner in owners for name in dir(type(owner)) if callable(getattr(type(owner), name))}
    called = set(re.findall(r"(\w+)\(", " ".join(inline_code(ROOT / "docs/operators.md"))))
    assert {name for name in methods if not name.startswith("_")} <= called
