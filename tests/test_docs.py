"""The manual's commands, settings, links and Python are the product's."""

import re
import shlex
import shutil
from itertools import takewhile
from pathlib import Path

import pytest
import typer
import yaml

import regraft
from regraft.cli.app import app
from regraft.recipes.recipe import Recipe
from regraft.schema import load_config
from regraft.selection.config import SearchConfig
from regraft.training.config import TrainingConfig
from tests.tiny import save_tiny_llama

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The examples run as they are written, but on a tiny model and with these flags added.
SMALL = {
    "retrofit": ["--tokens", 1500, "--context", 512],
    "distill": ["--tokens", 600],
    "search": ["--layers", 2],
    "eval": ["--context", 128, "--tokens", 128, "--limit", 2, "--shots", 0, "--answer-tokens", 2],
    "generate": ["--max-new-tokens", 4],
}
SETTINGS = {"steps": Recipe, "sample": SearchConfig, "stages": TrainingConfig, "data": TrainingConfig}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def command_lines(block):
    lines = re.findall(r"(?:^|-m |bin/)regraft (.*)", block.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_every_command_has_a_function_of_its_name():
    commands = typer.main.get_command(app).commands
    assert set(regraft.__all__) == {*commands, "attach", "detach", "UserError"}
    assert all(callable(getattr(regraft, name)) for name in commands)


def test_commands_in_the_docs_parse():
    commands, parsed = typer.main.get_command(app).commands, 0
    for block in (block for page in PAGES for block in blocks(page, "sh")):
        for name, *arguments in command_lines(block):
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


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "results.md"], ids=lambda page: page.name)
def test_examples_run(page, cli, shared, chats, tmp_path, monkeypatch, quick_timing):
    """In order, in one folder. A block that begins with a file's name as a comment is saved under it.

    A block of JSON is saved as questions.jsonl.
    """
    monkeypatch.chdir(tmp_path)
    depth = 30 if page.name == "surgery.md" else 4
    teacher = str(save_tiny_llama(tmp_path / "teacher", num_hidden_layers=depth, max_position_embeddings=2048))
    shutil.copy(chats, "chats.jsonl")
    Path("data").symlink_to(shared / "data")
    Path("examples").symlink_to(ROOT / "examples")
    Path("surgery.yaml").write_text('decoder: {layers: {"0, 2": {mixer: {type: gdn}}}}')

    variables = {}

    def provide(model):
        if not Path(model).exists():
            regraft.convert(teacher, model, "surgery.yaml")

    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        block = re.sub(rf"{TEACHER}|TEACHER", teacher, block).replace("tensor_parallel: 2", "tensor_parallel: 1")
        if language == "yaml":
            check_settings(block, teacher)
        elif language == "json":
            Path("questions.jsonl").write_text(block)
        elif language == "python":
            for model in re.findall(r'from_pretrained\("(\w+)"', block):
                provide(model)
            exec(block, variables)
        elif language == "sh" and "lm-eval:" not in block:  # which downloads its task
            for name, model, *flags in command_lines(re.sub(r"--context \d+", "--context 300", block)):
                others = takewhile(lambda word: word[0] != "-", flags) if name == "eval" else ()
                for each in (model, *others):
                    provide(each)
                status, _, err = cli(name, model, *flags, *smaller(name, flags))
                # Whether a random model passes a gate is chance. Status 2 would be a mistake in the example.
                assert status in ((0, 1) if "--fail-under" in flags else (0,)), err


def smaller(command, flags):
    if "--dry-run" in flags:
        return []
    lowered = {"--layers": ["--layers", 2], "--keep": ["--answer-tokens", 2, "--limit", 12]}
    return SMALL.get(command, []) + [word for flag in flags for word in lowered.get(flag, ())]


def check_settings(block, teacher):
    named = re.match(r"# (\S+\.yaml)\n", block)
    (path := Path(named[1] if named else "unnamed.yaml")).write_text(block)
    if kinds := [kind for key, kind in SETTINGS.items() if key in yaml.safe_load(block)]:
        load_config(kinds[0], path)
    else:
        regraft.convert(teacher, "unwritten", path, dry_run=True)
