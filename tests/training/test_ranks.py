"""Several ranks must do what one process does."""

import json
import os
import subprocess
import sys

import pytest
import torch
import yaml

from regraft import distill
from regraft.data.batches import Batch, Piece
from regraft.execution.ranks import on_first_rank
from regraft.mixers.registry import BUILT_IN
from regraft.surgery.placement import per_layer
from regraft.training.config import Hardware
from regraft.training.prediction import mean_losses
from tests.families import save_tiny_family
from tests.tiny import save_tiny_llama
from tests.training.cases import (
    ONE_GDN,
    assert_same_figures,
    assert_same_training,
    config,
    convert,
    paired,
    stage,
    weights,
)
from tests.training.processes import launch, run_all

EVERY_LOSS = {"reverse_kl": 1, "forward_kl": 0.5, "jensen_shannon": 0.5, "cross_entropy": 0.2, "activations": 0.1}
EVERY_MIXER = [example for kind, spec in BUILT_IN.items() if kind != "stochastic" for example in spec.examples.values()]
EACH_STAGE = [stage("fit", 2), stage("align", 2, rate_scale=0.1), stage("distill", 2, train=["all"], losses=EVERY_LOSS)]
LAYOUTS = {  # ranks, hardware, cases
    "fsdp": (2, {"micro_batch_tokens": 64}, ["every_mixer", "supernet", "experts"]),
    "tensor": (2, {"tensor_parallel": 2}, ["every_mixer", "supernet", "experts"]),
    "both": (4, {"tensor_parallel": 2, "activation_checkpointing": True}, ["hybrid", "bfloat16"]),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_llama, hybrid, supernet, one_gdn, chats):
    """Each layout's cases, and all alone. Three rows do not divide among two ranks, and nor does one."""
    folder = tmp_path_factory.mktemp("ranks")
    deep = save_tiny_llama(
        folder / "deep", num_hidden_layers=len(EVERY_MIXER), mlp_bias=True, tie_word_embeddings=False
    )
    moe = save_tiny_family(folder / "moe", "qwen3_moe")
    cases = {
        "every_mixer": (convert(deep, per_layer(EVERY_MIXER), folder / "every_mixer"), deep, EACH_STAGE, {}),
        "experts": (convert(moe, ONE_GDN, folder / "experts"), moe, EACH_STAGE[2:], {}),
        "hybrid": (hybrid, tiny_llama, EACH_STAGE, {}),
        "supernet": (
            supernet,
            tiny_llama,
            [
                stage("distill", 4, rows=1, placements={"strategy": "full_layout"}, optimizer="muon"),
                stage("on_policy", 1, sampling_temperature=0),
                stage("sft", 1, train=["head"]),
            ],
            {"generated": {"share": 0.3, "tokens": 160}},
        ),
        "bfloat16": (one_gdn, tiny_llama, [stage("distill", 2, train=["new_mixers", "mlps"])], {"dtype": "bfloat16"}),
    }

    def planned(layout, hardware, names):
        for name in names:
            student, teacher, stages, settings = cases[name]
            settings = config(chats, *stages, hardware=hardware, **settings)
            yield {"student": student, "out": folder / layout / name, "teacher": teacher, "config": settings}

    run_all(planned("alone", {}, cases))
    for ranks in (2, 4):
        work = [run for layout, (count, *plan) in LAYOUTS.items() if count == ranks for run in planned(layout, *plan)]
        assert launch(ranks, run_all, work) == 0
    return folder, {name: case[0] for name, case in cases.items()}


def test_every_layout_gives_the_losses_and_updates_of_one_process(runs, subtests):
    """One test, so that the launches are not repeated by each of the suite's workers."""
    folder, students = runs
    for layout, (_, _, names) in LAYOUTS.items():
        for name in names:
            with subtests.test(layout=layout, case=name):
                if name == "bfloat16":
                    assert_same_figures(folder / layout / name, folder / "alone" / name, tolerance=0.05)
                else:
                    assert_same_training(folder / layout / name, folder / "alone" / name, students[name])


def hold_half(student, teacher):
    def in_layers(tensor_parallel=1):
        named = paired(student, teacher, tensor_parallel=tensor_parallel).named_parameters()
        return sum(getattr(each, "to_local", each.detach)().numel() for name, each in named if ".blocks." in name)

    whole = on_first_rank(in_layers)
    assert [in_layers(tensor) / whole for tensor in (1, 2)] == pytest.approx([0.5, 0.5], abs=0.02)


def count_columns(student, teacher):
    pair, seen = paired(student, teacher), []
    pair.student.blocks[3].mlp.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].shape[:2]))
    batch = Batch.from_rows([[Piece.scoring_last(range(3, 23), 19)]] * 3)
    mean_losses(pair, batch, {"cross_entropy": 1}, Hardware())
    assert seen == [(1, 20), (1, 10)]


def test_two_ranks_share_the_columns_of_a_row_that_is_left_over(one_gdn, tiny_llama):
    assert launch(2, count_columns, one_gdn, tiny_llama) == 0


def test_in_bfloat16_two_ranks_fit_and_align_to_the_very_weights_of_one(tiny_llama, one_gdn, tmp_path):
    """The default stages of a small budget, on the teacher's own sampled text."""
    run = {"student": one_gdn, "teacher": tiny_llama, "tokens": 1500, "config": {"dtype": "bfloat16"}}
    assert launch(1, run_all, [run | {"out": tmp_path / "alone"}]) == 0
    assert launch(2, run_all, [run | {"out": tmp_path / "together"}]) == 0
    torch.testing.assert_close(weights(tmp_path / "together"), weights(tmp_path / "alone"), rtol=0, atol=0)


def test_each_of_two_ranks_holds_half_of_both_models_layers(hybrid, tiny_llama):
    assert launch(2, hold_half, hybrid, tiny_llama) == 0


def test_the_command_runs_under_torchrun(tiny_llama, one_gdn, chats, tmp_path):
    settings = config(chats, stage("distill", 2))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["distill", one_gdn, tmp_path / "out", "--teacher", tiny_llama, "--config", tmp_path / "config.yaml"]
    done = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "-m", "regraft", *command, "--json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    alone = distill(one_gdn, tmp_path / "alone", teacher=tiny_llama, config=settings)
    assert json.loads(done.stdout)["trained_tokens"] == alone.trained_tokens  # printed once
    assert_same_training(tmp_path / "out", tmp_path / "alone", one_gdn)


def require_setting(value):
    assert os.environ.get("REGRAFT_DTYPE") == value


def test_ranks_have_the_environment_of_the_test_that_starts_them(monkeypatch):
    for dtype in "bfloat16", "float32":
        monkeypatch.setenv("REGRAFT_DTYPE", dtype)
        assert launch(1, require_setting, dtype) == 0
