"""The manual's links, commands and configs. Tests of each topic run its longer examples."""

import re
import shlex

import pytest
import typer.main
from markdown_it import MarkdownIt

from hostler.backends.discovery import discover
from hostler.catalog.catalog import Catalog
from hostler.cli.main import app
from tests.support.programs import ROOT, code_blocks

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


def tokens_of(path):
    blocks = MarkdownIt().enable("table").parse(path.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def anchors_of(path):
    tokens = tokens_of(path)
    titles = (
        tokens[at + 1].content for at, each in enumerate(tokens) if each.type == "heading_open"
    )
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def links():
    for page in PAGES:
        for token in tokens_of(ROOT / page):
            target = token.attrs.get("href") or token.attrs.get("src")
            if target and "://" not in target:
                yield page, target


def commands():
    """The arguments of each `hostler` in code, up to a comment, pipe or redirection."""
    for page in PAGES:
        for token in tokens_of(ROOT / page):
            if token.type == "code_inline" or token.info == "sh":
                found = re.findall(r"(?:^|bin/|=\S+ )hostler (\w[^#|>&\n]*)", token.content, re.M)
                yield from (each.strip() for each in found)


def test_every_link_leads_to_a_page_and_a_heading():
    def is_broken(page, target):
        name, _, anchor = target.partition("#")
        path = (ROOT / page).parent / name if name else ROOT / page
        return not path.exists() or (anchor and anchor not in anchors_of(path))

    found = list(links())
    assert ("README.md", "docs/gpus.md") in found
    assert [link for link in found if is_broken(*link)] == []


@pytest.mark.parametrize("line", sorted(set(commands())))
def test_a_command_and_its_flags_exist(line):
    command, words = typer.main.get_command(app), shlex.split(line.partition(" -- ")[0])
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        command = command.commands[words.pop(0)]
    flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    assert {word for word in words if word.startswith("--")} <= flags


@pytest.mark.parametrize("text", code_blocks("docs/models.md", "yaml"))
def test_a_config_is_read_with_no_key_ignored(tmp_path, text):
    (tmp_path / "example.yaml").write_text(text)
    (entry,) = Catalog(tmp_path, discover()).entries()
    assert (entry.config.warnings, entry.config.sampling) == ((), {"temperature": 0.2})
