"""The manual's commands, settings, links and Python are the product's."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

import regraft
from regraft.cli.app import app
from regraft.recipes.recipe import Recipe
from regraft.schema import load_config
from regraft.selection.config import SearchConfig

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_every_command_has_a_function_of_its_name():
    commands = typer.main.get_command(app).commands
    assert set(regraft.__all__) == {*commands, "UserError"}
    assert all(callable(getattr(regraft, name)) for name in commands)


def test_commands_in_the_docs_parse():
    commands, parsed = typer.main.get_command(app).commands, 0
    for block in (block for page in PAGES for block in blocks(page, "sh")):
        for line in re.findall(r"(?:^|-m |bin/)regraft (.*)", block.replace("\\\n", " "), re.MULTILINE):
            name, *arguments = shlex.split(line, comments=True)
            commands[name].make_context(name, arguments)
            parsed += 1
    assert parsed >= len(commands)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(("page", "kind"), [("retrofit.md", Recipe), ("search.md", SearchConfig)])
def test_settings_in_the_docs_are_valid(page, kind, tmp_path):
    (block,) = blocks(ROOT / "docs" / page, "yaml")
    (tmp_path / "settings.yaml").write_text(block)
    assert load_config(kind, tmp_path / "settings.yaml").model_fields_set


def test_python_in_the_docs_runs(tiny_llama, chats, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(chats, "chats.jsonl")
    for page in ("python.md", "checkpoints.md", "kernels.md"):
        for block in blocks(ROOT / "docs" / page, "python"):
            exec(block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_llama)), {})
    assert "The sky is" in capsys.readouterr().out
