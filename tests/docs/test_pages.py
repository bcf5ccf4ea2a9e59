"""What the pages show must be what the product takes."""

import importlib
import json
import re
import shlex

import click
import jsonschema
import pytest
import yaml

from stateward.cli.main import MODULES
from tests.docs.pages import PAGES, ROOT, blocks

SCHEMAS = ROOT / "gateway/stateward/schemas"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    titles = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), target


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


@each_page
def test_commands_parse(page):
    for block in blocks(page, "sh"):
        for line in re.findall(r"(?:^|&& |\$\()stateward ([^#&|>)\n]+)", block.replace("\\\n", " "), re.MULTILINE):
            name, *arguments = shlex.split(line)
            command = importlib.import_module(f"stateward.cli.{MODULES[name]}").command
            if isinstance(command, click.Group):
                command = command.commands[arguments.pop(0)]
            command.make_parser(click.Context(command)).parse_args(arguments)


@each_page
def test_suites_and_tasks_fit_their_schemas(page):
    suite, task = (json.loads((SCHEMAS / f"{kind}.schema.json").read_text()) for kind in ("suite", "task"))
    for block in blocks(page, "yaml"):
        document = yaml.safe_load(block)
        if document.keys() & task["properties"].keys() - suite["properties"].keys():
            jsonschema.validate({"prompt": "Hello.", "expect": [], **document}, task)
        else:
            jsonschema.validate(document, suite)
