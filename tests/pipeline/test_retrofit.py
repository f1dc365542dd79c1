import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

import regraft
import regraft.model
from regraft.data.stream import TokenStream
from regraft.execution import weights
from regraft.execution.weights import load_model
from regraft.selection.result import Effort
from regraft.selection.scorer import Scorer, packed_row
from regraft.surgery.blueprint import open_model
from regraft.training.sinks import unfitted_sinks
from tests.events import counted, message, stopped_at, update
from tests.families import save_tiny_family
from tests.tiny import save_tiny_llama
from tests.training.processes import launch

SMALL = ["--tokens", 3000]


@pytest.fixture(autouse=True)
def in_float32(monkeypatch, quick_timing):
    monkeypatch.setenv("REGRAFT_DTYPE", "float32")


def retrofit(cli, *arguments):
    status, out, err = cli("retrofit", *arguments)
    assert status == 0, err
    report = json.loads((arguments[1] / "report.json").read_text())
    assert [spec.label for spec in open_model(arguments[1]).architecture.mixers] == report["layers"]
    assert [path.name for path in arguments[1].parent.iterdir() if path.is_dir()] == [arguments[1].name]
    return report, out, err


def write_recipe(path, *steps, **keys):
    sizes = {
        "lengths": [256],
        "tokens": 256,
        "long_texts": 0,
        "depths": 1,
        "key_rows": 0,
        "replies": 1,
        "reply_tokens": 4,
    }
    defaults = {"generated": {"share": 0}, "held_out": {"tokens": 256}, "report": sizes}
    path.write_text(yaml.safe_dump({"steps": list(steps), **defaults, **keys}))
    return path


def search_step(method="uniform", **keys):
    rows = {"length": 128, "texts": 1, "probes": 0}
    return {"search": {"method": method, "sample": rows, "check": rows, "fit_tokens": 128}, **keys}


def test_the_default_needs_no_data_and_prints_what_it_made(cli, tiny_llama, tmp_path):
    report, out, _ = retrofit(cli, tiny_llama, tmp_path / "out", *SMALL)
    assert report["recipe"] == "auto" and report["cache_ratio"] < 0.5
    (step,) = report["steps"]
    (chosen,) = (each for each in step["search"]["candidates"] if each["chosen"])
    assert chosen["kl"] <= step["search"]["floor"]["kl"] and step["training"] is None
    assert all(label.startswith("cache") for label in report["layers"])
    assert report["layer_map"] in out
    assert all(label in out for label in ("KL from the teacher", "KV cache of", "teacher: ", "hybrid: "))
    assert 0.5 * 3000 < report["trained_tokens"] <= 3000 and report["generated_tokens"] == 0
    assert report["command"] == "regraft retrofit TEACHER OUT --tokens 3000"

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    assert model.generation_config.eos_token_id == [2, 0] and model.lm_head.weight is model.model.embed_tokens.weight
    assert tokenizer.chat_template == AutoTokenizer.from_pretrained(tiny_llama).chat_template
    assert all((tmp_path / "out" / name).stat().st_size for name in ("report.html", "README.md"))


def test_gdn_layers_are_ranked_fitted_aligned_and_distilled(cli, tiny_llama, chats, tmp_path):
    flags = ["--mixer", "GDN", "--layers", 2, "--data", chats, "--tokens", 16000]
    report, _, err = retrofit(cli, tiny_llama, tmp_path / "out", *flags)
    (step,) = report["steps"]
    ranked = sorted(range(4), key=step["search"]["layer_scores"].__getitem__)
    assert [layer for layer, label in enumerate(report["layers"]) if label == "gdn"] == sorted(ranked[:2])
    assert [stage["type"] for stage in step["training"]["stages"]] == ["fit", "align", "distill"]
    assert step["training"]["stages"][-1]["held_out"]["kl"] < 0.8 * step["training"]["before"]["kl"]
    # The search has fitted them, so the step's own fit has nothing to do.
    assert err.count("trains 2 of 4 mixers") == 2 and step["training"]["stages"][0]["tokens"] == 0


def test_apriel_h1_converts_in_steps_and_keeps_each(cli, tiny_llama, chats, tmp_path):
    deep = tmp_path / "deep" / "model"
    regraft.convert(tiny_llama, deep, [{"decoder": {"num_blocks": 6}}])
    flags = "--recipe", "apriel-h1", "--layers", 5, "--data", chats
    report, _, _ = retrofit(cli, deep, tmp_path / "run" / "out", *flags, *SMALL)
    assert [step["search"] and step["search"]["method"] for step in report["steps"]] == ["loo", "mmr", "mmr", None]
    (tuning,) = report["steps"][-1]["training"]["stages"]
    assert (tuning["type"], tuning["trains"]) == ("sft", "trains mixers; freezes embeddings, norms, mlps")
    kept = [open_model(tmp_path / "run/out" / step["checkpoint"]).architecture for step in report["steps"][:3]]
    mambas = [{layer for layer, spec in enumerate(each.mixers) if spec.type == "mamba"} for each in kept]
    assert list(map(len, mambas)) == [3, 4, 5] and mambas[0] < mambas[1] < mambas[2]
    trained = [
        [(stage["type"], stage["trains"].partition(" mixers")[0]) for stage in step["training"]["stages"][1:]]
        for step in report["steps"][:2]
    ]
    assert trained == [
        [("align", f"trains {new} of 6"), ("distill", f"trains {total} of 6")] for new, total in ((3, 3), (1, 4))
    ]


def test_supernet_is_trained_searched_and_extracted(cli, tiny_llama, chats, tmp_path):
    report, _, _ = retrofit(
        cli, tiny_llama, tmp_path / "out", "--recipe", "supernet", "--layers", 3, "--data", chats, *SMALL
    )
    supernet, hybrid = open_model(tmp_path / "out/steps/1-supernet"), open_model(tmp_path / "out")
    extracted = supernet.apply(report["steps"][1]["search"]["surgery"])
    assert report["layers"].count("attention") == 1 and extracted.names == hybrid.names
    assert all((extracted.read(name) == hybrid.read(name)).all() for name in hybrid.names)


@pytest.mark.parametrize("target", ["transformers", "gguf"])
def test_a_target_gives_a_model_that_exports(cli, tiny_llama, chats, tmp_path, target):
    recipe = write_recipe(tmp_path / "recipe.yaml", search_step("auto"))
    retrofit(cli, tiny_llama, tmp_path / "out", "--recipe", recipe, "--target", target, "--layers", 2, "--data", chats)
    status, _, err = cli("export", tmp_path / "out", tmp_path / "exported", "--format", target)
    assert status == 0, err


def test_a_stock_target_gets_fitted_sink_logits(cli, chats, tmp_path, tmp_path_factory):
    teacher = save_tiny_llama(tmp_path_factory.mktemp("teacher"), max_position_embeddings=1024)
    flags = "--target", "gguf", "--layers", 3, "--context", 640, "--tokens", 3000, "--data", chats
    report, _, _ = retrofit(cli, teacher, tmp_path / "out", *flags)
    assert report["layers"].count("window 512+logit") == 3
    assert not unfitted_sinks(open_model(tmp_path / "out"))
    status, out, err = cli("export", tmp_path / "out", tmp_path / "out.gguf", "--format", "gguf", "--json")
    assert status == 0 and json.loads(out)["model_type"] == "granite_swa", err


@pytest.mark.parametrize("mixer", ["gdn", "mamba2"])
def test_a_recurrent_mixer_with_a_share_of_the_cache_is_chosen_by_head(cli, tiny_llama, chats, tmp_path, mixer):
    report, _, _ = retrofit(
        cli, tiny_llama, tmp_path / "out", "--mixer", mixer, "--cache", 0.7, "--data", chats, *SMALL
    )
    assert report["recipe"] == "recurrent" and report["steps"][0]["search"]["method"] == "heads"
    assert report["cache_ratio"] <= 0.7 and any(mixer in layer and "attention" in layer for layer in report["layers"])


def test_training_that_does_harm_is_dropped(cli, tiny_llama, chats, tmp_path):
    harmful = {"type": "distill", "tokens": 512, "length": 128, "batch_tokens": 128, "mixer_rate": 1}
    recipe = write_recipe(tmp_path / "recipe.yaml", search_step("window", train=[harmful], only_if_better=True))
    report, out, _ = retrofit(cli, tiny_llama, tmp_path / "out", "--recipe", recipe, "--layers", 2, "--data", chats)
    assert report["steps"][0]["discarded"] and "did not improve" in out
    teacher, hybrid = open_model(tiny_llama), open_model(tmp_path / "out")
    assert all((teacher.read(name) == hybrid.read(name)).all() for name in teacher.names)


def test_a_stopped_recipe_resumes_at_its_step(tiny_llama, chats, tmp_path):
    train = [{"type": "align", "tokens": 256, "length": 128, "batch_tokens": 128}]
    recipe = write_recipe(tmp_path / "recipe.yaml", search_step(up_to=0.25, train=train), search_step(train=train))

    def start(name, layers=3, **flags):
        return regraft.retrofit(tiny_llama, tmp_path / name, recipe=recipe, layers=layers, data=[chats], **flags)

    with counted(update) as unbroken:
        start("unbroken")
    with counted(update) as before, stopped_at(message("Step 2 of 2")):
        start("broken")
    assert not (tmp_path / "broken").exists()
    for dry_run in (True, False):
        with pytest.raises(regraft.UserError, match="layers was 3 and is 2"):
            start("broken", layers=2, dry_run=dry_run)
    with counted(update) as after:
        start("broken")
    assert before.count > 0 and before.count + after.count == unbroken.count
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("broken", "unbroken")}) == 1


MISTAKES = {
    "missing model": (["./absent", "out"], "absent"),
    "missing data": (["TEACHER", "out", "--data", "absent.jsonl"], "absent.jsonl"),
    "empty data": (["TEACHER", "out", "--data", "empty.txt"], "empty.txt"),
    "too many layers": (["TEACHER", "out", "--mixer", "gdn", "--layers", 99], "only 4"),
    "existing out": (["TEACHER", "taken"], "did not write"),
    "missing search": (["TEACHER", "out", "--reuse", "absent"], "absent has no search"),
    "a recipe that is gone": (["TEACHER", "out", "--recipe", "layers"], "give --layers"),
    "out is the source": (["TEACHER", "TEACHER", "--overwrite"], "is an input"),
    "out holds the data": (["TEACHER", "taken", "--overwrite", "--data", "taken/notes.txt"], "notes.txt"),
    "unknown mixer": (["TEACHER", "out", "--mixer", "gnd"], "'gdn'"),
    "unknown recipe": (["TEACHER", "out", "--recipe", "supernt"], "'supernet'"),
    "mistyped recipe": (["TEACHER", "out", "--recipe", "typo.yaml"], "typo.yaml, line 3"),
    "unreachable speed": (["TEACHER", "out", "--speedup", 400], "Ask for less"),
    "slower": (["TEACHER", "out", "--speedup", 0.5], "greater than 1"),
    "past the limit": (["TEACHER", "out", "--context", 600], "limit of 512"),
    "unservable mixer": (["TEACHER", "out", "--mixer", "kda", "--target", "gguf"], "cannot run kda"),
}


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]], ids=["run", "dry run"])
@pytest.mark.parametrize(("arguments", "words"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_are_told_at_once_and_write_nothing(cli, tiny_llama, tmp_path, monkeypatch, arguments, words, dry_run):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "from_numpy", None)  # no weight may be read
    Path("empty.txt").touch()
    Path("taken").mkdir()
    Path("taken/notes.txt").write_text("Some words to train on.\n" * 50)
    Path("typo.yaml").write_text("steps:\n  - search: {method: loo}\n    trian: []\n")
    before = sorted(tmp_path.rglob("*"))
    status, out, err = cli("retrofit", *(tiny_llama if word == "TEACHER" else word for word in arguments), *dry_run)
    assert (status, out) == (2, "") and words in err and len(err.splitlines()) == 1
    assert sorted(tmp_path.rglob("*")) == before


def start_on_this_rank(teacher, out, recipe, chats):
    regraft.retrofit(teacher, out, recipe=recipe, layers=2, data=[chats])


def test_two_ranks_make_the_hybrid_that_one_does(tiny_llama, chats, tmp_path):
    train = [{"type": "align", "tokens": 512, "length": 128, "batch_tokens": 256}]
    recipe = write_recipe(tmp_path / "recipe.yaml", search_step("loo", train=train), dtype="float32")
    start_on_this_rank(tiny_llama, tmp_path / "alone", recipe, chats)
    assert launch(2, start_on_this_rank, tiny_llama, tmp_path / "together", recipe, chats) == 0
    alone, together = (open_model(tmp_path / name) for name in ("alone", "together"))
    assert alone.architecture == together.architecture
    for name in alone.names:
        torch.testing.assert_close(alone.read(name), together.read(name), atol=2e-3, rtol=0)


def by_head(teacher, out):
    regraft.retrofit(teacher, out, cache=0.4, tokens=4000)


def test_the_default_gives_one_hybrid_alone_on_two_ranks_streamed_or_resumed(tiny_llama, tmp_path, monkeypatch):
    by_head(tiny_llama, tmp_path / "alone")
    assert launch(2, by_head, tiny_llama, tmp_path / "together") == 0
    with stopped_at(message("Measuring")):
        by_head(tiny_llama, tmp_path / "resumed")
    by_head(tiny_llama, tmp_path / "resumed")
    monkeypatch.setenv("REGRAFT_MEMORY", "400kB")
    by_head(tiny_llama, tmp_path / "streamed")

    alone = open_model(tmp_path / "alone")
    assert any("scorer" in name for name in alone.names) and not alone.unfitted_caches
    for other in (open_model(tmp_path / name) for name in ("together", "resumed", "streamed")):
        assert other.architecture == alone.architecture
        for name in alone.names:
            ours, theirs = other.read(name), alone.read(name)
            # Rounding can turn eigenvectors of like eigenvalues into each other, which these products do not show.
            if name.endswith("encoder"):
                ours, theirs = (each @ each.swapaxes(1, 2) for each in (ours, theirs))
            elif name.endswith("decoder"):
                ours, theirs = (each.swapaxes(1, 2) @ each for each in (ours, theirs))
            torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-2)
    ids = torch.arange(500)[None] % 259
    ours, theirs = (load_model(each)(ids).cache.nbytes for each in (alone, tiny_llama))
    assert 0.35 < ours / theirs <= 0.4


def test_a_qwen_teacher_without_a_template_in_bf16(cli, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAFT_DTYPE", "bfloat16")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen3Config(**sizes, head_dim=8, num_hidden_layers=2, vocab_size=264, max_position_embeddings=512)
    teacher, tokenizer = tmp_path / "teacher" / "qwen", AutoTokenizer.from_pretrained(tiny_llama)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(teacher)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(teacher)
    report, _, _ = retrofit(cli, teacher, tmp_path / "run" / "out", "--mixer", "kda", "--layers", 1, *SMALL)
    assert sorted(report["layers"]) == ["attention", "kda"] and "bfloat16" in report["hardware"]


def test_a_goal_too_large_to_time_here_is_timed_smaller(cli, tiny_llama, chats, tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAFT_MEMORY", "2MB")
    recipe = write_recipe(tmp_path / "recipe.yaml", search_step())
    flags = ["--recipe", recipe, "--layers", 2, "--batch", 4096, "--data", chats]
    report, out, _ = retrofit(cli, tiny_llama, tmp_path / "out", *flags)
    assert report["speed"]["batch"] == 2 and "do not fit on this device" in out


def test_a_teacher_that_does_not_fit_is_retrofitted_but_not_timed(cli, tiny_llama, chats, tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAFT_MEMORY", "80kB")
    recipe = write_recipe(tmp_path / "recipe.yaml", search_step("swap", train=[{"type": "align", "tokens": 512}]))
    report, out, _ = retrofit(cli, tiny_llama, tmp_path / "out", "--recipe", recipe, "--layers", 2, "--data", chats)
    assert report["speed"] is None and "predicted and not timed" in out
    assert "it decoded" not in (tmp_path / "out/README.md").read_text()


def test_the_mixers_that_the_search_measured_are_those_that_are_written(cli, tiny_llama, chats, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.yaml", search_step())
    report, _, _ = retrofit(cli, tiny_llama, tmp_path / "out", "--recipe", recipe, "--layers", 2, "--data", chats)
    (chosen,) = (each for each in report["steps"][0]["search"]["candidates"] if each["chosen"])
    stream = TokenStream([chats], AutoTokenizer.from_pretrained(tiny_llama), length=128, split="held_out", seed=0)
    rows = [packed_row(stream.take(1))]
    score = Scorer(load_model(tiny_llama), rows, Effort()).score(load_model(tmp_path / "out"))
    assert score.kl == pytest.approx(chosen["kl"], rel=1e-5)


def test_a_failure_in_measuring_leaves_the_checkpoint(cli, tiny_llama, chats, tmp_path, monkeypatch):
    recipe, out = write_recipe(tmp_path / "recipe.yaml", search_step()), tmp_path / "out"
    command = tiny_llama, out, "--recipe", recipe, "--layers", 2, "--data", chats
    with monkeypatch.context() as patch:
        patch.setattr(
            "regraft.pipeline.reporting.compare_decoding", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)
        )
        status, _, err = cli("retrofit", *command)
    assert status == 2 and "Lower --batch or --context" in err and not (out / "report.json").exists()
    written = open_model(out).fingerprint()

    out.rename(tmp_path / "aside")
    regraft.convert(tiny_llama, out)  # another model there is not taken for ours
    assert "already exists" in cli("retrofit", *command)[2]
    shutil.rmtree(out)
    (tmp_path / "aside").rename(out)
    retrofit(cli, *command)
    assert open_model(out).fingerprint() == written


def test_the_teacher_s_weights_are_read_once(cli, tiny_llama, tmp_path, monkeypatch):
    reads, read = Counter(), weights.read_tensor
    monkeypatch.setattr(
        weights, "read_tensor", lambda weight, *rest: reads.update([getattr(weight, "name", "")]) or read(weight, *rest)
    )
    retrofit(cli, tiny_llama, tmp_path / "out", *SMALL)
    assert {reads[weight.name] for weight in open_model(tiny_llama).plan.values()} == {2}  # the second time to be timed


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe", "olmo2"])
def test_other_families_run_to_their_report(cli, chats, tmp_path, family):
    teacher = save_tiny_family(tmp_path / "teacher" / family, family)
    recipe = write_recipe(tmp_path / "recipe.yaml", search_step("loo", train=[{"type": "align", "tokens": 512}]))
    report, _, _ = retrofit(cli, teacher, tmp_path / "run/out", "--recipe", recipe, "--layers", 1, "--data", chats)
    assert report["layers"].count("gdn") == 1
    assert report["layers"].count("window 9") == (2 if family == "gemma3_text" else 0)


def test_a_distillation_that_cannot_fit_is_refused_at_once_unless_it_is_optional(
    cli, tiny_llama, chats, tmp_path, monkeypatch
):
    monkeypatch.setenv("REGRAFT_MEMORY", "80kB")
    step, flags = search_step("window", train=[{"type": "distill", "tokens": 256}]), ["--layers", 2, "--data", chats]
    recipe = write_recipe(tmp_path / "recipe.yaml", step)
    status, _, err = cli("retrofit", tiny_llama, tmp_path / "out", "--recipe", recipe, *flags)
    assert status == 2 and "fewer `layers`" in err and len(err.splitlines()) == 1
    write_recipe(recipe, step | {"only_if_better": True})
    report, _, err = retrofit(cli, tiny_llama, tmp_path / "out", "--recipe", recipe, *flags)
    assert "It is skipped" in err and report["trained_tokens"] == 0
