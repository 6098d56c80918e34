"""The examples in the README, the manual and the notebooks run as written."""

import inspect
import json
import re
import shlex
import shutil
from operator import attrgetter
from pathlib import Path

import pytest
from typer.testing import CliRunner

import nljax as nl
from nljax.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
REDUCED_SETTINGS = {
    "RUNS": 100,
    "ATTACKS": [10**6],
    "STEPS": 20,
    "GAMES": 2,
    "ROUNDS": 4,
    "EPISODES": 500,
    "OTHERS": {},
    "ATTACKERS": 2,
    "ESTIMATORS": {"nested": "closed_form"},
    "FEATURES": [4],
    "LAYERS": [(2,)],
}
"""Notebooks' settings, cut to one shape each, since every shape compiles for seconds."""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    text, names = page.read_text("utf-8"), {}
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Path(code.split()[1]).write_text(code, "utf-8")  # Its first line names it.
        elif language == "sh":
            for command in re.findall(r"^nljax (.*)", code.replace("\\\n", ""), re.MULTILINE):
                result = CliRunner().invoke(app, shlex.split(command, comments=True))
                assert result.exit_code == 0, result.output


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda n: n.name)
def test_notebook(notebook, tmp_path, monkeypatch):
    """In this process, which has compiled most of what the cells need."""
    monkeypatch.chdir(tmp_path)
    cells, names = json.loads(notebook.read_text("utf-8"))["cells"], {}
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    assert all(cell["execution_count"] for cell in cells if cell["cell_type"] == "code")
    assert not re.search(
        r"(/home|/Users|/root|/tmp|/work|site-packages)/", notebook.read_text("utf-8")
    )
    for source in code:
        for name, value in REDUCED_SETTINGS.items():
            source = re.sub(f"^{name} = .*", f"{name} = {value}", source, flags=re.MULTILINE)
        exec(source, names)


def test_api_page_lists_every_public_name_and_each_has_a_docstring():
    listed = re.findall(r"nljax\.([\w.]+)", (ROOT / "docs/api.md").read_text("utf-8"))
    modules = {"": nl, "dynamic.": nl.dynamic, "plot.": nl.plot, "theory.": nl.theory}
    for name in (prefix + name for prefix, module in modules.items() for name in module.__all__):
        if not inspect.ismodule(member := attrgetter(name)(nl)):
            assert name in listed
            assert member.__doc__, name
            # Python gives a NamedTuple or a dataclass its signature as a docstring.
            assert not member.__doc__.startswith(f"{member.__name__}("), name


def test_functions_named_for_the_papers_equations_exist():
    tables = (ROOT / "docs/mathematics.md").read_text("utf-8").split("\n## ")[0]
    names = set(re.findall(r"`([\w.]+)`", tables)) - {"nljax"}
    assert len(names) > 15
    assert all(callable(attrgetter(name)(nl)) for name in names)
