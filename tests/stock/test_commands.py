"""The commands on a model that has no family's record, and overlays of those that have one."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import regraft
from regraft.checkpoint.digest import file_digest
from regraft.errors import UserError
from regraft.execution.opening import open_any
from regraft.execution.weights import load_model
from regraft.surgery.blueprint import open_model
from regraft.surgery.overlay import Overlay
from regraft.surgery.placement import per_layer
from tests.families import FAMILIES, save_tiny_family, stock_class
from tests.tiny_stock import save_tiny_stock, tiny_config, tiny_overlay, tiny_stock

IDS = torch.randint(3, 259, (1, 120), generator=torch.Generator().manual_seed(0))
ROWS = {"texts": 0, "probes": 0, "long_probes": 1}
SIZES = {"lengths": [128], "tokens": 64, "long_texts": 1, "depths": 1, "key_rows": 0, "replies": 1, "reply_tokens": 4}
RECIPE = {
    "steps": [{"search": {"method": "heads", "sample": ROWS, "check": ROWS, "scorer_tokens": 256}}],
    "report": SIZES | {"long_suite": {"questions": 4}},
}


@pytest.fixture(scope="module", autouse=True)
def in_float32(quick_timing):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REGRAFT_DTYPE", "float32")
        yield


@pytest.fixture(scope="module")
def made(tmp_path_factory, in_float32):
    """A teacher with a vision tower, recurrent layers and full ones, and its default hybrid."""
    folder = tmp_path_factory.mktemp("stock")
    teacher = save_tiny_stock(folder / "private-teacher", "qwen3_5")
    config = json.loads((teacher / "config.json").read_text())
    (teacher / "config.json").write_text(json.dumps(config | {"_name_or_path": str(teacher)}))
    (recipe := folder / "recipe.yaml").write_text(json.dumps(RECIPE))
    return teacher, folder / "out", regraft.retrofit(teacher, folder / "out", recipe=recipe, cache=0.7, context=512)


@torch.no_grad()
def test_out_is_the_teachers_files_with_an_overlay(made):
    teacher, out, report = made
    assert file_digest(out / "model.safetensors") == file_digest(teacher / "model.safetensors")
    assert not any(b"private-teacher" in path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert "recurrent" in report.layers and any(label.startswith("cache") for label in report.layers)

    hybrid = AutoModelForImageTextToText.from_pretrained(out, trust_remote_code=True)
    plain = AutoModelForImageTextToText.from_pretrained(teacher)
    before = plain(IDS).logits
    assert (hybrid(IDS).logits - before).abs().max() > 1e-3
    torch.testing.assert_close(regraft.attach(plain, out)(IDS).logits, hybrid(IDS).logits)


def test_every_command_takes_it(made, cli, tmp_path):
    teacher, out, _ = made
    overlay = tmp_path / "overlay"
    assert cli("export", out, overlay, "--format", "overlay")[0] == 0
    assert {path.name for path in overlay.glob("[!.]*")} == {"overlay.json", "overlay.safetensors", "README.md"}
    assert (
        Overlay.read(overlay).teacher.fingerprint
        == json.loads((out / "report.json").read_text())["teacher_fingerprint"]
    )

    asked = "Hello there. " * 8, "--temperature", 0, "--max-new-tokens", 12
    whole, attached = cli("generate", out, *asked), cli("generate", teacher, *asked, "--overlay", overlay)
    assert whole[:2] == attached[:2] and whole[0] == 0

    timed = regraft.bench(teacher, overlay=overlay, batches=[2], contexts=[256])
    described = regraft.inspect(out).architecture.cache_bytes(256, 4) / regraft.inspect(
        teacher
    ).architecture.cache_bytes(256, 4)
    assert timed["cache_ratio"] == pytest.approx(described, rel=0.1) and described <= 0.7

    sizes = {"tasks": ["likelihood"], "context": 256, "tokens": 256}
    pair, hybrid = regraft.eval(teacher, overlay=overlay, **sizes), regraft.eval(out, teacher, **sizes)
    assert pair["long_context"]["kl"]["value"] == hybrid["long_context"]["kl"]["value"] > 0


@pytest.mark.parametrize(
    "flags", [{"mixer": "gdn"}, {"layers": 1}, {"target": "gguf"}, {"tokens": 500_000}, {"recipe": "supernet"}]
)
def test_what_needs_a_record_names_the_default(made, flags):
    with pytest.raises(UserError, match="The default needs none: `regraft retrofit"):
        regraft.retrofit(made[0], dry_run=True, **flags)


def test_so_do_convert_distill_and_other_exports(made, cli, tmp_path):
    for model in made[:2]:
        for command, *flags in ["convert"], ["distill"], ["export", "--format", "gguf"]:
            status, _, err = cli(command, model, tmp_path / "new", *flags)
            assert status == 2 and "The default needs none" in err


def test_a_vision_tower_stays_unless_the_work_needs_our_class(tmp_path, capsys):
    teacher = save_tiny_family(tmp_path / "teacher", "mistral3")
    whole, text = (regraft.retrofit(teacher, dry_run=True, **flags) for flags in ({}, {"layers": 2}))
    assert whole.parameters > text.parameters == open_model(teacher).architecture.parameters


@pytest.mark.parametrize(
    ("quantisation", "bits"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.125),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 32}}},
            },
            4.5,
        ),
    ],
)
def test_a_dry_run_of_quantised_weights_needs_only_their_config(quantisation, bits, tmp_path):
    config = tiny_config("llama", tie_word_embeddings=False).to_dict() | {"dtype": "bfloat16"}
    found = []
    for stated in config, config | {"quantization_config": quantisation}:
        (tmp_path / "config.json").write_text(json.dumps(stated))
        found.append(regraft.retrofit(tmp_path, dry_run=True, device="h100"))
    in_layers = found[0].parameters - 2 * 288 * 64
    assert found[0].weight_bytes - found[1].weight_bytes == pytest.approx(in_layers * (16 - bits) / 8, abs=1)


def test_what_this_machine_cannot_load_is_refused_at_once_and_told_in_a_dry_run(made, tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAFT_MEMORY", "100kB")
    with pytest.raises(UserError, match=r"holds its .* of weights at once"):
        regraft.retrofit(made[0], tmp_path / "out")
    assert not list(tmp_path.iterdir())
    assert "would not start on this machine" in regraft.retrofit(made[0], dry_run=True, device="h100").notes[0]


@pytest.mark.parametrize("stated", [{}, {"quantization_config": {"quant_method": "modelopt"}}])
def test_weights_whose_scales_transformers_would_ignore_are_refused(stated, tmp_path):
    folder = save_tiny_stock(tmp_path, "gemma2")
    scale = {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}
    save_file(load_file(folder / "model.safetensors") | scale, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | stated))
    with pytest.raises(UserError, match=r"without their scales|no quantization_config"):
        regraft.retrofit(folder, dry_run=True)


def test_the_file_of_weights_that_a_config_names_is_read_and_copied(tmp_path):
    folder, tuned = save_tiny_stock(tmp_path / "teacher", "gemma2"), save_tiny_stock(tmp_path / "tuned", "gemma2", 1)
    shutil.copy(tuned / "model.safetensors", folder / "tuned.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "tuned.safetensors"}
    (folder / "config.json").write_text(json.dumps(config))
    tiny_overlay(tiny_stock("gemma2"), block=128).write(tmp_path / "overlay")
    open_any(folder, tmp_path / "overlay").write(tmp_path / "out")
    replies = [
        "".join(regraft.generate(each, "Hi", temperature=0, max_new_tokens=8)) for each in (tmp_path / "out", tuned)
    ]
    assert replies[0] == replies[1] and not (tmp_path / "out" / "model.safetensors").exists()


def test_an_overlay_is_refused_by_the_same_model_with_another_window():
    windowed, full = (tiny_stock("mistral", sliding_window=size) for size in (12, None))
    for model, other in (windowed, full), (full, windowed):
        with pytest.raises(UserError, match="sliding window"):
            regraft.attach(model, tiny_overlay(other, layers=[0]))


def test_damaged_weights_are_refused(made, tmp_path):
    tensors = load_file(made[0] / "model.safetensors")
    name = next(name for name in tensors if name.endswith("q_proj.weight"))
    for damaged, message in (tensors | {name: tensors[name] / 0}, "not finite"), ({name: tensors[name]}, "calls for"):
        shutil.copytree(made[0], tmp_path / "damaged", dirs_exist_ok=True)
        save_file(damaged, tmp_path / "damaged" / "model.safetensors", {"format": "pt"})
        with pytest.raises(UserError, match=message):
            regraft.generate(tmp_path / "damaged", "Hi")


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", *FAMILIES])
@torch.no_grad()
def test_an_overlay_of_our_class_gives_the_same_logits_on_the_stock_one(family, tmp_path):
    teacher = save_tiny_family(tmp_path / "teacher", family)
    stock = stock_class(family).from_pretrained(teacher)
    layers = [index for index, spec in enumerate(open_model(teacher).architecture.mixers) if not spec.window_size]
    overlay = tiny_overlay(stock, kept=(3, 3, 3), layers=layers or [0], lifetimes=(None,) * 3 if layers else (8,) * 3)
    surgery = [
        spec and {"window_size": None, "cache": spec.cache.model_dump()} for spec in map(overlay.layers.get, range(4))
    ]
    hybrid = open_model(teacher).apply(per_layer(surgery))
    hybrid.changed(hybrid.architecture, hybrid.plan | overlay.plan).write(tmp_path / "out")

    regraft.export(tmp_path / "out", tmp_path / "overlay", "overlay")
    plain, attached = stock(IDS).logits, regraft.attach(stock, tmp_path / "overlay")(IDS).logits
    assert (attached - load_model(tmp_path / "out")(IDS).logits).abs().mean() < 0.05 * (attached - plain).abs().mean()


def test_a_hybrid_that_has_other_changes_is_no_overlay(tiny_llama, tmp_path):
    stock = AutoModelForCausalLM.from_pretrained(tiny_llama)
    overlay = tiny_overlay(stock, layers=[0])
    cached = open_model(tiny_llama).apply(
        per_layer([{"cache": overlay.layers[0].cache.model_dump()}, None, None, None])
    )
    with pytest.raises(UserError, match="not fitted"):
        regraft.export(cached, tmp_path / "overlay", "overlay")
    cached = cached.changed(cached.architecture, cached.plan | overlay.plan)
    cached.write(tmp_path / "out")
    AutoModelForCausalLM.from_pretrained(tmp_path / "out").save_pretrained(tmp_path / "saved")
    for changed in cached.apply(per_layer([None, {"window_size": 8}, None, None])), tmp_path / "saved":
        with pytest.raises(UserError, match="by more than an overlay"):
            regraft.export(changed, tmp_path / "overlay", "overlay")
    assert not (tmp_path / "overlay").exists()
