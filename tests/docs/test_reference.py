"""The reference lists exactly what is public, and the manual's links lead somewhere."""

import inspect
import re
import tomllib

import click
import pytest
import yaml

import gpuboost as gb
from gpuboost.cli import main
from scheduler_plugins import config
from tests.docs.pages import DOCS, PAGES, README, ROOT, name_of

_API_ENTRY = re.compile(r"^::: gpuboost\.(\w+)\n((?: .*\n)*)", re.MULTILINE)


def api_entries():
    """For each name that docs/api.md draws from its docstring, the options of mkdocstrings."""
    entries = _API_ENTRY.findall((DOCS / "api.md").read_text())
    return {name: yaml.safe_load(block)["options"] if block else {} for name, block in entries}


def documented_parameters(function):
    """The names in the `Parameters` section of its docstring."""
    section = inspect.getdoc(function).partition("Parameters\n----------\n")[2]
    section = re.split(r"^\w+\n-+$", section, flags=re.MULTILINE)[0]
    headings = re.findall(r"^[\w*][\w*, ]*(?=\n {4})", section, re.MULTILINE)
    return {name.strip(" *") for heading in headings for name in heading.split(",")}


def rows_under(page, heading):
    """For each row of the section's tables, the code in each cell."""
    section = (DOCS / "reference" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall(r"`([^`]+)`", cell) for cell in row] for row in rows]


def names_under(page, heading):
    return {name for row in rows_under(page, heading) for name in row[0]}


def test_every_public_name_is_listed():
    assert {*api_entries(), "__version__"} == set(gb.__all__)
    assert "`gpuboost.__version__`" in (DOCS / "api.md").read_text()


@pytest.mark.parametrize("name", [name for name in gb.__all__ if inspect.isfunction(getattr(gb, name))])
def test_every_argument_is_explained(name):
    function = getattr(gb, name)
    arguments = set(inspect.signature(function).parameters)
    explained = documented_parameters(function)
    assert explained <= arguments
    if name in ("cv", "train_forest", "tune"):  # Their docstrings refer to train's.
        explained |= documented_parameters(gb.train)
    if len(arguments) > 1:  # The first sentence explains a single argument.
        assert arguments <= explained


@pytest.mark.parametrize("name", ["Dataset", "Job", "Model", "Reservation"])
def test_every_member_is_listed_and_explained(name):
    kind = getattr(gb, name)
    members = {member for member in (*dir(kind), *inspect.get_annotations(kind)) if member[0] != "_"}
    listed = api_entries()[name]["members"]
    assert {*listed, *documented_parameters(kind)} == members
    assert not [member for member in listed if not getattr(kind, member).__doc__]


def test_every_command_is_listed_with_its_options():
    options = {
        name: {flag for each in command.params if isinstance(each, click.Option) for flag in each.opts}
        for name, command in main.commands.items()
    }
    assert {row[0][0]: set(row[1]) for row in rows_under("commands.md", "Overview")} == options


def test_every_setting_is_listed():
    settings = {*config._SETTINGS, *config._TEAM, *config._USER, *config._CLIENT_SETTINGS}
    assert names_under("configuration.md", "Settings") == settings


def test_every_extra_is_listed():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert names_under("configuration.md", "Extras") == set(extras)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    return anchors | set(re.findall(r"^::: (\S+)", prose_of(page), re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_in(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    readme = README.read_text()
    assert not [name for name in map(name_of, PAGES[1:]) if f"({name})" not in readme]
