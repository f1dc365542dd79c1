"""The command from end to end, in one process."""

import json
import re
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from regraft import UserError, distill
from regraft.data.stream import TokenStream
from regraft.evaluation.divergence import compare
from regraft.execution.weights import Loader, load_model
from regraft.model.tokenizer import load_tokenizer
from regraft.schema import load_config
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from regraft.training import end_to_end, layerwise, prediction
from regraft.training.config import TrainingConfig
from regraft.training.ridge import Regression
from regraft.training.sharding import check_split
from tests.events import counted, rename, update
from tests.families import FAMILIES, save_tiny_family
from tests.tiny import save_tiny_llama
from tests.training.cases import HYBRID, ONE_GDN, WINDOW, config, convert, metrics, stage, weights

ROOT = Path(__file__).parents[2]


def changed(before, after):
    old = weights(before)
    return {name for name, weight in weights(after).items() if not torch.equal(weight, old[name])}


def held_out_kl(student, teacher, data, rows=2):
    held_out = TokenStream([data], load_tokenizer(teacher), length=64, split="held_out", repeat=False).take(rows)
    return compare(*(load_model(each, dtype=torch.float32) for each in (student, teacher)), [held_out]).kl.value


def test_each_stage_brings_the_student_closer(tiny_llama, hybrid, chats, tmp_path):
    stages = stage("fit", 8), stage("align", 12, first_tokens=0), stage("distill", 8, mixer_rate=3e-3)
    settings = config(chats, *stages, held_out={"tokens": 256, "every": 5}, tensorboard=str(tmp_path / "board"))
    summary = distill(hybrid, tmp_path / "out", teacher=tiny_llama, config=settings)
    kl = [summary.before.kl, *(each.held_out.kl for each in summary.stages)]
    assert all(after < 0.95 * before for before, after in pairwise(kl)), kl
    assert changed(hybrid, tmp_path / "out") == {name for name in weights(hybrid) if ".mixer." in name}

    # The figure is that of the checkpoint that was written, and the tokens are the stream's, the window's trials too.
    tokenizer = load_tokenizer(tiny_llama)
    assert held_out_kl(tmp_path / "out", tiny_llama, chats, rows=4) == pytest.approx(kl[-1], rel=1e-3)
    assert summary.trained_tokens == int(TokenStream([chats], tokenizer, length=64).take(3 * (28 + 2 + 3)).real.sum())

    assert json.loads((tmp_path / "out" / "training.json").read_text()) == summary.to_json()
    measured = [row for row in metrics(tmp_path / "out") if "held_out/kl" in row]
    assert [row["step"] for row in measured if row["stage"] == "2-align"] == [5, 10, 12]
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [event.value for event in board.Scalars("3-distill/loss")] == pytest.approx(
        [loss for _, loss in summary.stages[2].curve]
    )


def test_the_fit_improves_each_mixer_and_does_not_undo_training(tiny_llama, hybrid, chats, tmp_path):
    students = [hybrid]

    def errors(*stages):
        """Each layer's, from an alignment step whose learning rate is too small to matter."""
        probes = [stage("align", 1, rows=6, layers=[layer], rate_scale=1e-9, length=60 + layer) for layer in range(4)]
        students.append(tmp_path / str(len(students)))
        settings = config(chats, *stages, *probes, held_out={"tokens": 0}, seed=0)
        summary = distill(*students[-2:], teacher=tiny_llama, config=settings)
        return torch.tensor([each.curve[0][1] for each in summary.stages[-4:]])

    start, fitted = errors(stage("align", 1, rate_scale=1e-9)), errors(stage("fit", 8))
    aligned, refitted = errors(stage("align", 12)), errors(stage("fit", 2))
    assert (fitted < 0.9 * start).all() and (aligned < fitted).all() and (refitted < 1.02 * aligned).all()


def test_a_solve_that_raises_a_window_s_kl_is_undone(tiny_llama, supernet, chats, tmp_path, monkeypatch):
    monkeypatch.setattr(Regression, "solve", lambda self, prior: (-3 * prior, 0.0))
    distill(supernet, tmp_path / "out", teacher=tiny_llama, config=config(chats, stage("fit", 2)))
    assert {name.split(".")[6] for name in changed(supernet, tmp_path / "out")} == {"gdn"}


def test_a_supernet_improves_in_every_placement(tiny_llama, supernet, chats, tmp_path):
    settings = config(
        chats, stage("fit", 4), stage("distill", 6, mixer_rate=3e-3, placements={"named": {"attention": 0.3}})
    )
    summary = distill(supernet, tmp_path / "out", teacher=tiny_llama, config=settings)
    before, after = summary.before.placements, summary.stages[-1].held_out.placements
    assert after["attention"].kl == 0 and all(after[name].kl < 0.9 * before[name].kl for name in ("window", "gdn"))
    assert summary.before.kl == pytest.approx((before["window"].kl + before["gdn"].kl) / 2)
    assert not any(".attention." in name for name in changed(supernet, tmp_path / "out"))


def test_on_policy_scores_the_student_s_own_replies(tiny_llama, one_gdn, chats, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(
        end_to_end, "mean_losses", lambda *args, real=prediction.mean_losses: seen.append(args[1]) or real(*args)
    )
    settings = config(chats, stage("on_policy", 1, rows=2, sampling_temperature=0))
    distill(one_gdn, tmp_path / "out", teacher=tiny_llama, config=settings)
    (batch,), tokenizer = seen, load_tokenizer(one_gdn)
    scored = batch.targets >= 0
    logits = load_model(one_gdn, dtype=torch.float32).cpu()(batch.input_ids).logits
    assert torch.equal(logits.argmax(-1)[scored], batch.targets[scored])
    for tokens, row in zip(batch.input_ids, scored, strict=True):
        assert tokenizer.decode(tokens[: int(row.int().argmax()) + 1]).endswith("<|start|>assistant\n")


def test_fine_tuning_needs_no_teacher_and_keeps_the_head_tied(one_gdn, chats, tmp_path):
    settings = config(chats, stage("sft", 4, rate=1e-2, train=["head", "mlps"], layers=[1]), dtype="bfloat16")
    summary = distill(one_gdn, tmp_path / "out", config=settings)
    assert summary.before.kl is None and summary.stages[0].held_out.cross_entropy < summary.before.cross_entropy - 0.2
    mlp = {f"model.decoder.blocks.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
    assert changed(one_gdn, tmp_path / "out") == {"model.embed_tokens.weight", *mlp}  # the frozen were never rounded
    model = load_model(tmp_path / "out")
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.generation_config.eos_token_id == [2, 0]


def test_training_leaves_the_weights_that_it_shares_with_the_teacher_alone(tiny_llama, one_gdn, chats, tmp_path):
    """Had the teacher in memory moved with its student, the run's KL would not be that from the teacher on disk."""
    settings = config(chats, stage("distill", 2, train=["all"], rate=1e-2))
    summary = distill(one_gdn, tmp_path / "out", teacher=tiny_llama, config=settings)
    assert "model.embed_tokens.weight" in changed(one_gdn, tmp_path / "out")
    assert held_out_kl(tmp_path / "out", tiny_llama, chats) == pytest.approx(summary.stages[0].held_out.kl, rel=1e-3)


def test_the_result_does_not_depend_on_the_memory(tiny_llama, hybrid, chats, tmp_path, monkeypatch):
    """With little, the teacher is streamed and each round of the fit and the alignment is as short as it can be."""
    settings = config(chats, stage("fit", 4), stage("align", 6), stage("distill", 2, layers=[0]))
    with counted(rename()) as ample_saves:
        distill(hybrid, tmp_path / "ample", teacher=tiny_llama, config=settings)
    monkeypatch.setenv("REGRAFT_MEMORY", "200kB")
    assert Loader(open_model(tiny_llama), torch.float32).streamed
    with counted(rename()) as scarce_saves:
        distill(hybrid, tmp_path / "scarce", teacher=tiny_llama, config=settings)
    assert scarce_saves.count == ample_saves.count + 5  # the alignment has six rounds, each of which saves
    torch.testing.assert_close(weights(tmp_path / "scarce"), weights(tmp_path / "ample"), rtol=0, atol=0)


def test_epochs_lower_the_error_for_the_same_tokens(tiny_llama, one_gdn, chats, tmp_path):
    def aligned(epochs):
        settings = config(chats, stage("fit"), stage("align", 6, epochs=epochs))
        return distill(one_gdn, tmp_path / str(epochs), teacher=tiny_llama, config=settings).stages[1]

    once, often = aligned(1), aligned(6)
    assert (often.tokens, often.steps) == (once.tokens, once.steps)
    assert often.curve[0] == once.curve[0] and often.held_out.kl < 0.9 * once.held_out.kl


def test_lone_tokens_teach_a_mixer_how_a_text_begins(tiny_llama, one_gdn, chats, tmp_path):
    def error(share):
        settings = config(chats, stage("fit"), stage("align", 12, epochs=3, first_tokens=share))
        distill(one_gdn, tmp_path / str(share), teacher=tiny_llama, config=settings)
        firsts = torch.arange(len(load_tokenizer(open_model(tiny_llama))))[:, None]
        ours, theirs = (load_model(each)(firsts).logits for each in (tmp_path / str(share), tiny_llama))
        return (ours - theirs).square().mean()

    assert error(0.25) < 0.95 * error(0)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, lambda spread: 1e-3 * spread),
        ({"relative_rate": 4e-3}, lambda spread: 4e-3 * spread),
        ({"mixer_rate": 2.5e-4}, lambda spread: 2.5e-4),
    ],
)
def test_a_learning_rate_that_is_left_out_follows_the_size_of_the_weights(chats, tmp_path, given, expected):
    """Adam's first step moves a weight by the learning rate."""
    teacher = save_tiny_llama(tmp_path / "teacher", initializer_range=0.05)
    student = convert(teacher, per_layer([WINDOW]), tmp_path / "student")
    distill(student, tmp_path / "out", teacher=teacher, config=config(chats, stage("distill", 1, warmup=0, **given)))
    before, after = (
        weights(each)["model.decoder.blocks.0.mixer.v_proj.weight"] for each in (student, tmp_path / "out")
    )
    assert float((after - before).abs().max()) == pytest.approx(expected(float(before.std())), rel=0.01)


@pytest.mark.parametrize("kind", ["gdn", "kda", "mamba", "mamba2"])
def test_a_gate_moves_as_far_in_a_step_whatever_the_size_of_its_inputs(tiny_llama, kind):
    teacher = open_model(tiny_llama)
    mixer = Loader(teacher).mixer(teacher.apply(per_layer([{"type": kind}] * 4)), 0)
    small, large = mixer.step_sizes(20), mixer.step_sizes(200)
    lowered = {name: small[name] / large[name] for name in small if small[name] != large[name]}
    assert lowered and lowered == pytest.approx(dict.fromkeys(mixer.gate_weights, 10))
    assert all(mixer.get_parameter(name).shape[1] == teacher.architecture.hidden_size for name in lowered)


def test_a_round_never_ends_inside_an_epoch(tiny_llama, one_gdn, chats, tmp_path, monkeypatch):
    hidden_size = open_model(tiny_llama).architecture.hidden_size
    monkeypatch.setattr(layerwise, "EPOCH_NUMBERS", 3 * 192 * hidden_size)
    stages = stage("fit"), stage("align", 8, epochs=2)
    distill(one_gdn, tmp_path / "whole", teacher=tiny_llama, config=config(chats, *stages))
    settings = config(chats, *stages, hardware={"save_minutes": 0}, held_out={"tokens": 128, "every": 5})
    distill(one_gdn, tmp_path / "cut", teacher=tiny_llama, config=settings)
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=0)
    measured = [
        line["step"] for line in metrics(tmp_path / "cut") if "held_out/kl" in line and line["stage"] == "2-align"
    ]
    assert measured == [6, 8]


def test_what_cannot_be_held_for_training_is_refused_first(tiny_llama, hybrid, chats, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("REGRAFT_MEMORY", "100kB")
    with pytest.raises(UserError, match=r"distill stage needs .* fewer `layers`"):
        distill(hybrid, tmp_path / "out", teacher=tiny_llama, config=config(chats, stage("fit"), stage("distill")))
    assert "1-fit" not in capsys.readouterr().err


def test_running_out_of_memory_names_the_setting(cli, tiny_llama, one_gdn, chats, tmp_path):
    flags = "--teacher", tiny_llama, "--data", chats, "--tokens", 1500
    with update(lambda: torch.empty(2**60, dtype=torch.uint8)):
        status, _, err = cli("distill", one_gdn, tmp_path / "out", *flags)
    assert status == 2 and "not enough memory. Lower hardware.micro_batch_tokens" in err


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_fitted_aligned_and_distilled(family, chats, tmp_path):
    teacher = save_tiny_family(tmp_path / "teacher", family)
    stages = stage("fit", 3), stage("align", 4), stage("distill", 2, train=["all"])
    summary = distill(
        open_model(teacher).apply(HYBRID), tmp_path / "out", teacher=teacher, config=config(chats, *stages)
    )
    assert summary.stages[-1].held_out.kl < 0.9 * summary.before.kl
    assert held_out_kl(tmp_path / "out", teacher, chats) == pytest.approx(summary.stages[-1].held_out.kl, rel=1e-3)


def test_without_data_the_teacher_s_generations_are_read_counted_and_reused(cli, tiny_llama, one_gdn, tmp_path):
    (tmp_path / "config.yaml").write_text(f"generated: {{path: {tmp_path / 'kept.jsonl'}, tokens: 400}}")
    command = ["distill", one_gdn, tmp_path / "out", "--teacher", tiny_llama, "--config", tmp_path / "config.yaml"]
    status, out, _ = cli(*command, "--tokens", 1500, "--json")
    summary = json.loads(out)
    assert status == 0 and [each["type"] for each in summary["stages"]] == ["fit", "align"]
    assert summary["generated_tokens"] == 400 and 0 < summary["trained_tokens"] <= 1500
    status, out, err = cli(*command, "--tokens", 1500, "--overwrite")
    assert status == 0 and "Reusing" in err and f"trained on {summary['trained_tokens']:,} tokens" in out
    assert "2-align: trains 1 of 4 mixers; freezes embeddings, norms, the other mixers, mlps" in err


def test_heads_padded_to_different_sizes_are_compared_on_what_they_share(tiny_llama, one_gdn, chats, tmp_path):
    padded = shutil.copytree(tiny_llama, tmp_path / "padded")
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    model.resize_token_embeddings(272, mean_resizing=False)
    model.save_pretrained(padded)
    settings = config(chats, stage("distill", 1))
    plain, wide = (
        distill(one_gdn, tmp_path / f"{t.name}_out", teacher=t, config=settings) for t in (tiny_llama, padded)
    )
    assert wide.stages[0].held_out.kl == pytest.approx(plain.stages[0].held_out.kl, rel=1e-4)


@pytest.fixture(scope="module")
def bad(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("bad")
    swapped = shutil.copytree(tiny_llama, folder / "swapped") / "tokenizer.json"
    tokenizer = json.loads(swapped.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    swapped.write_text(json.dumps(tokenizer))
    save_tiny_llama(folder / "narrow", vocab_size=128)
    save_tiny_llama(folder / "shallow", num_hidden_layers=3)
    (folder / "empty.jsonl").touch()
    (folder / "broken.jsonl").write_text('{"text": "fine"}\n{"text": "cut\n')
    (folder / "prose.txt").write_text("No replies here. " * 99)
    return folder


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ("--teacher {bad}/swapped", "", "different tokenizers"),
        ("--teacher {bad}/narrow", "", "the embedding has 128 rows"),
        ("--teacher {bad}/shallow", "", "student has 4 layers of width 32 and the teacher 3"),
        ("--teacher {student}", "", "nothing to train"),
        ("", "", "needs a teacher"),
        ("--teacher {teacher} --data {bad}/absent.txt", "", "absent.txt"),
        ("--teacher {teacher} --data {bad}/empty.jsonl", "", "empty.jsonl"),
        ("--teacher {teacher} --data {bad}/broken.jsonl", "", r"broken.jsonl\D+2"),
        ("--teacher {teacher} --tokens 0", "", "at least 1"),
        ("--data {bad}/prose.txt", "stages: [{type: sft, tokens: 9}]", "nothing to supervise"),
        ("", "stages: [{type: sft, tokens: 9}]", "needs data"),
        ("--teacher {teacher}", "stages:\n- type: align\n  token: 9", r"config.yaml\D+3.*Did you mean 'tokens'"),
        ("--teacher {teacher}", "stages: [{type: distil}]", "Did you mean 'distill'"),
        ("--teacher {teacher}", "stages: [{type: distill, losses: {}}]", "at least one loss"),
        ("--teacher {teacher}", "stages: [{type: fit, layers: [4]}]", "layer 4"),
        ("--teacher {teacher}", "stages: [{type: distill, placements: {strategy: uniform}}]", "not a supernet"),
        ("--teacher {teacher}", "hardware: {tensor_parallel: 2}", "does not divide the number of ranks"),
    ],
)
def test_mistakes_are_refused_before_any_work(cli, bad, tiny_llama, one_gdn, tmp_path, arguments, settings, message):
    (tmp_path / "config.yaml").write_text(settings or "seed: 0")
    flags = [word.format(bad=bad, teacher=tiny_llama, student=one_gdn) for word in arguments.split()]
    status, out, err = cli("distill", one_gdn, tmp_path / "out", "--config", tmp_path / "config.yaml", *flags)
    assert (status, out) == (2, "") and re.search(message, err) and err.count("\n") == 1, err
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_an_existing_output_is_kept(cli, tiny_llama, one_gdn, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    assert cli("distill", one_gdn, tmp_path, "--teacher", tiny_llama)[0] == 2
    assert cli("distill", one_gdn, one_gdn, "--teacher", tiny_llama, "--overwrite")[0] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_heads_that_do_not_divide_are_named(one_gdn):
    with pytest.raises(UserError, match=r"Layer 0: .*head_groups 2 cannot be split among 4 ranks"):
        check_split(open_model(one_gdn).architecture, 4)


def test_the_configs_in_the_examples_and_the_docs_are_valid(tmp_path):
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("training.md", "scaling.md"))
    blocks = re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL)
    examples = [path.read_text() for path in (ROOT / "examples" / "training").glob("*.yaml")]
    assert blocks and examples
    for text in blocks + examples:
        (tmp_path / "config.yaml").write_text(text)
        assert load_config(TrainingConfig, tmp_path / "config.yaml").tokens > 0


def test_rows_are_cut_to_the_models_limit(tiny_llama, one_gdn, chats, tmp_path, capsys):
    settings = config(chats, {"type": "distill", "tokens": 4096, "length": 4096, "batch_tokens": 512})
    summary = distill(one_gdn, tmp_path / "out", teacher=tiny_llama, config=settings)
    assert summary.stages[0].steps == 8 and "limit of 512 tokens" in capsys.readouterr().err


def test_prompts_that_cannot_fit_are_refused_before_the_first_stage(tiny_llama, one_gdn, chats, tmp_path, capsys):
    settings = config(chats, stage("fit"), {"type": "on_policy", "tokens": 64, "length": 16})
    with pytest.raises(UserError, match="No prompt"):
        distill(one_gdn, tmp_path / "out", teacher=tiny_llama, config=settings)
    assert "1-fit" not in capsys.readouterr().err


def test_frozen_weights_of_another_dtype_keep_their_bytes(tiny_llama, chats, tmp_path):
    teacher = shutil.copytree(tiny_llama, tmp_path / "teacher")
    stored = {name: each + 1e-4 if "norm" in name else each.bfloat16() for name, each in weights(teacher).items()}
    save_file(stored, teacher / "model.safetensors")
    student = convert(teacher, ONE_GDN, tmp_path / "student")
    distill(student, tmp_path / "out", teacher=teacher, config=config(chats, stage("fit")))
    assert weights(tmp_path / "out")["model.norm.weight"].equal(stored["model.norm.weight"])
