"""What the pages show must be what the product takes. Each link, command and YAML example is a case of its own."""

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
SUITE, TASK = (json.loads((SCHEMAS / f"{kind}.schema.json").read_text()) for kind in ("suite", "task"))


def links(page):
    return dict.fromkeys(re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()))


def command_lines(page):
    script = "".join(blocks(page, "sh")).replace("\\\n", " ")
    return re.findall(r"(?:^|&& |\$\()(?:[A-Z_]+=\S+ )*stateward ([^#&|>)\n]+)", script, re.MULTILINE)


def yaml_examples(page):
    return blocks(page, "yaml")


def cases(find):
    return [
        pytest.param(page, found, id=f"{page.relative_to(ROOT)}-{number}")
        for page in PAGES
        for number, found in enumerate(find(page), 1)
    ]


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    titles = re.findall(r"^#+ (.+)$", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    file = page.parent / name if name else page
    return file.exists() and (not anchor or anchor in anchors(file))


def usage_error(line):
    """Why the command would refuse these words, or None. Values are not checked, since they name the reader's files."""
    name, *arguments = shlex.split(line)
    if name not in MODULES:
        return f"no command {name}"
    command = importlib.import_module(f"stateward.cli.{MODULES[name]}").command
    if isinstance(command, click.Group):
        command = command.commands[arguments.pop(0)]
    try:
        _, unused, _ = command.make_parser(click.Context(command)).parse_args(arguments)
    except click.UsageError as error:
        return error.format_message()
    return f"extra arguments {unused}" if unused else None


def schema_errors(text):
    """An example is part of a task if it has only `forbid`, or a key that only a task has, else of a suite."""
    document, schema = yaml.safe_load(text), SUITE
    if document.keys() == {"forbid"} or document.keys() & (TASK["properties"].keys() - SUITE["properties"].keys()):
        document, schema = {"prompt": "Hello.", "expect": [], **document}, TASK
    validator = jsonschema.validators.validator_for(schema)(schema)
    return [error.message for error in validator.iter_errors(document)]


def test_every_page_is_listed_in_the_readme_or_the_contents():
    lists = (ROOT / "README.md", ROOT / "docs/README.md")
    listed = {(page.parent / link.partition("#")[0]).resolve() for page in lists for link in links(page)}
    assert [page.name for page in PAGES if page not in lists and page.resolve() not in listed] == []


@pytest.mark.parametrize(("page", "link"), cases(links))
def test_a_link_resolves(page, link):
    assert resolves(page, link)


@pytest.mark.parametrize(("page", "line"), cases(command_lines))
def test_a_command_parses(page, line):
    assert usage_error(line) is None


@pytest.mark.parametrize(("page", "text"), cases(yaml_examples))
def test_a_suite_or_task_fits_its_schema(page, text):
    assert schema_errors(text) == []


@pytest.mark.parametrize(
    "link", ["docs/no-such-page.md", "docs/reference/suites/tasks.md#no-such-title", "#no-such-title"]
)
def test_a_broken_link_is_found(link):
    assert not resolves(ROOT / "README.md", link)


@pytest.mark.parametrize("line", ["rnu", "run --no-such-option", "run --agent", "show last again"])
def test_a_wrong_command_is_found(line):
    assert usage_error(line)


@pytest.mark.parametrize("text", ["stores: {shop: {ulr: x}}", "expect: [{insret: orders}]", "promt: Hello."])
def test_a_misspelt_key_is_found(text):
    assert schema_errors(text)
