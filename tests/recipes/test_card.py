"""The licence that the card carries, and the commands that it and the page print."""

import html
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard

import regraft
from regraft.checkpoint.reader import locate
from regraft.execution.opening import in_own_class
from regraft.report import write_presentation
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.exporters.hybrids import GDN, SINKS, WINDOW, save_hybrid
from tests.recipes.sample_report import sample_report
from tests.surgery.test_adapters import save_adapter
from tests.tiny import save_tiny_llama

OTHER = {"license": "other", "license_name": "lab-research", "license_link": "https://lab.example/terms"}
OTHER_CARD = "---\ntags: [chat]\n" + "".join(f"{key}: {value}\n" for key, value in OTHER.items()) + "---\n# Tiny"


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    save_hybrid(folder := tmp_path_factory.mktemp("card") / "hybrid", [SINKS, None])
    return folder


def card_for(teacher, folder):
    write_presentation(sample_report(teacher="TEACHER", steps=[], quality={}), folder, str(teacher))
    card = ModelCard.load(folder / "README.md")
    return {key: value for key, value in card.data.to_dict().items() if key.startswith("license")}, card.text


@pytest.mark.parametrize(
    ("readme", "metadata", "words"),
    [
        (OTHER_CARD, OTHER, r"applies: lab-research (https\://lab.example/terms)."),
        ("\ufeff---\r\nlicense: apache-2.0\r\n---\r\n", {"license": "apache-2.0"}, "applies: apache-2.0."),
        ("---\nlicense: [mit, cc-by-4.0]\n---", {"license": ["mit", "cc-by-4.0"]}, "applies: mit, cc-by-4.0."),
        ('---\nlicense: "a\\n---\\n# b"\n---', {"license": "a\n---\n# b"}, r"applies: a --- \# b."),
        (None, {}, "states no licence"),
        ("# Tiny\n\n---\nlicense: mit\n---\n", {}, "states no licence"),
        ("---\n---\nlicense: mit\n---\n", {}, "states no licence"),
        ("---\nlicense: {name: mit}\nlicense_name: 3\n---", {}, "states no licence"),
        ("---\nlicense: [mit\n---", {}, "could not be read"),
    ],
)
def test_the_card_has_the_licence_of_a_local_teacher(hybrid, tmp_path, readme, metadata, words):
    if readme is not None:
        (tmp_path / "README.md").write_bytes(readme.encode())
    found, text = card_for(tmp_path, hybrid)
    assert found == metadata and words in text


def test_the_licence_comes_from_the_hub_and_a_failure_there_loses_nothing(hub, hybrid, tiny_llama, capsys):  # noqa: F811
    (hub.publish(tiny_llama, "lab/tiny") / "README.md").write_text(OTHER_CARD)
    hub.failures["README"] = [503] * 100
    found, text = card_for("lab/tiny", hybrid)
    assert not found and "could not be read" in text and "will name no licence" in capsys.readouterr().err
    hub.failures.clear()
    assert card_for("lab/tiny", hybrid)[0] == OTHER


def test_an_adapter_that_states_no_licence_has_its_bases(hybrid, tiny_llama, tmp_path):
    (shutil.copytree(tiny_llama, tmp_path / "base") / "README.md").write_text(OTHER_CARD)
    save_adapter(tmp_path / "base", tmp_path / "adapter")
    assert card_for(tmp_path / "adapter", hybrid)[0] == OTHER
    (tmp_path / "adapter/README.md").write_text("---\nlicense: mit\n---")
    assert card_for(tmp_path / "adapter", hybrid)[0] == {"license": "mit"}


def test_the_card_names_the_licence_files_that_came_with_the_weights(hybrid, tmp_path):
    (shutil.copytree(hybrid, tmp_path / "copy") / "LICENSE.txt").touch()
    assert "this folder has LICENSE.txt." in card_for(tmp_path, tmp_path / "copy")[1]
    assert "this folder has" not in card_for(tmp_path, hybrid)[1]


@pytest.mark.parametrize(
    ("mixer", "dtype", "programs", "refusal"),
    [
        (SINKS, torch.float32, ["vllm"], "no stock class has sink tokens"),
        (WINDOW | {"query_scaling": {"beta": 0.1, "interval": 64}}, torch.float32, [], "no inference server does"),
        (GDN, torch.float16, ["transformers", "vllm", "llama-server"], None),
    ],
)
@pytest.mark.parametrize("document", ["report.html", "README.md"])
def test_commands_work_as_printed(cli, tmp_path, monkeypatch, mixer, dtype, programs, refusal, document):
    """They run inside the folder. Of a server's, only the path is checked."""
    (models := tmp_path / "my $models").mkdir()
    save_hybrid(folder := models / "it's", [mixer, None], dtype=dtype)
    monkeypatch.chdir(tmp_path)
    card_for("my $models/it's-teacher", folder.relative_to(tmp_path))
    text = (folder / document).read_text()
    assert "$models" not in text and "it's" not in html.unescape(text) and tmp_path.name not in text
    is_card = document == "README.md"
    blocks = re.findall(r"```(?:sh|python)\n(.*?)\n```" if is_card else "<pre>(.*?)</pre>", text, re.DOTALL)
    monkeypatch.chdir(folder)

    brief = {"eval": ["--limit", 1], "generate": ["--max-new-tokens", 2]}
    ran, served = [], []
    for block in blocks[:-1] if is_card else map(html.unescape, blocks[:-1]):  # the last is the one that made it
        if block.startswith("import"):
            exec(block, {})
            continue
        block = block.replace("long=8000", "long=600").replace("TEACHER", shlex.quote(f"{folder}-teacher"))
        for program, *arguments in map(shlex.split, block.splitlines()):
            if program == "regraft":
                status, _, err = cli(*arguments, *brief.get(arguments[0], []))
                assert status == 0, err
                ran.append(arguments[0])
            elif program != "pip":
                assert (folder / arguments[-1]).exists()
                served.append(program)
    assert ran[:2] == ["eval", "generate"] and served == programs
    assert refusal in text if refusal else "cannot be converted" not in text


@pytest.mark.parametrize("teacher", ["lab/tiny", "lab/tiny@main", "models/local", "./gone", "/gone", "~/gone"])
def test_only_a_teacher_on_the_hub_is_the_base_model(hub, hybrid, tiny_llama, teacher, tmp_path, monkeypatch):  # noqa: F811
    hub.publish(tiny_llama, "lab/tiny")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models" / "local").mkdir(parents=True)
    card_for(teacher, hybrid)
    card = ModelCard.load(hybrid / "README.md")
    assert card.data.base_model == ("lab/tiny" if teacher.startswith("lab") else None)
    assert card.data.pipeline_tag == "text-generation"
    assert "gone" not in card.content and "models/local" not in card.content


def test_a_tokenizer_that_gguf_cannot_hold_gets_no_command(tmp_path):
    save_hybrid(tmp_path / "hybrid", [GDN, None])
    (tmp_path / "hybrid/tokenizer.json").unlink()
    text = card_for(tmp_path, tmp_path / "hybrid")[1]
    assert "llama-server" not in text and "| llama.cpp | its tokenizer cannot" in text


@pytest.mark.parametrize("is_stock", [False, True])
def test_a_compressed_cache_loads_and_attaches_as_printed(cli, tmp_path, monkeypatch, quick_timing, is_stock):
    teacher = save_tiny_llama(tmp_path / "teacher")
    report = {"long_suite": {"questions": 0}, "tokens": 0, "long_texts": 0, "depths": 0, "key_rows": 0, "replies": 0}
    (tmp_path / "recipe.yaml").write_text(json.dumps({"steps": [{"search": {"method": "heads"}}], "report": report}))
    source = in_own_class(locate(teacher)) if is_stock else teacher
    regraft.retrofit(source, tmp_path / "out", recipe=tmp_path / "recipe.yaml", context=512, cache=0.5, tokens=1000)
    monkeypatch.chdir(tmp_path / "out")
    card = Path("README.md").read_text()
    assert ("import regraft.model" in card) != is_stock
    assert cli(*shlex.split(re.search("regraft (export .* overlay)", card)[1]))[0] == 0
    blocks = re.findall(r"```python\n(.*?)\n```", card, re.DOTALL)
    models, ids = [], torch.arange(3, 259).repeat(1, 2)
    for block in [*blocks, blocks[-1].rpartition("\n")[0]]:
        exec(block.replace("TEACHER", str(teacher)), names := {})
        models.append(names["model"])
    whole, attached, plain = (model(ids).logits for model in models)
    assert (whole - attached).abs().mean() < 0.1 * (whole - plain).abs().mean()
