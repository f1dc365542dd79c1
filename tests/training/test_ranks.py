"""Several ranks must do what one process does."""

import json
import os
import subprocess
import sys

import pytest
import torch
import yaml

from regraft.errors import UserError
from regraft.mixers.registry import BUILT_IN
from regraft.surgery.placement import per_layer
from regraft.training.distill import distill
from regraft.training.ranks import Ranks, join_ranks, on_first_rank
from regraft.training.sharding import local
from tests.tiny import save_tiny_llama
from tests.training.cases import assert_same_figures, assert_same_training, config, convert, paired, stage
from tests.training.processes import launch, run_all

EVERY_LOSS = {"reverse_kl": 1, "forward_kl": 0.5, "jensen_shannon": 0.5, "cross_entropy": 0.2, "activations": 0.1}
EVERY_MIXER = [example for kind, spec in BUILT_IN.items() if kind != "stochastic" for example in spec.examples.values()]
EACH_STAGE = [stage("fit", 2), stage("align", 2, rate_scale=0.1), stage("distill", 2, train=["all"], losses=EVERY_LOSS)]
LAYOUTS = {  # ranks, hardware, cases
    "fsdp": (2, {"micro_batch_tokens": 64}, ["every_mixer", "supernet"]),
    "tensor": (2, {"tensor_parallel": 2}, ["every_mixer", "supernet"]),
    "both": (4, {"tensor_parallel": 2, "activation_checkpointing": True}, ["hybrid", "bfloat16"]),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_llama, hybrid, supernet, one_gdn, chats):
    """Each layout's cases, and all alone. Three rows do not divide among two ranks, and one leaves a rank idle."""
    folder = tmp_path_factory.mktemp("ranks")
    deep = save_tiny_llama(
        folder / "deep", num_hidden_layers=len(EVERY_MIXER), mlp_bias=True, tie_word_embeddings=False
    )
    cases = {
        "every_mixer": (convert(deep, per_layer(EVERY_MIXER), folder / "every_mixer"), deep, EACH_STAGE, {}),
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


def share_outcomes():
    def refuse():
        raise UserError("no")

    assert on_first_rank(lambda: os.environ["RANK"]) == "0"
    with pytest.raises(UserError, match="no"):
        on_first_rank(refuse)


def test_all_ranks_get_the_first_rank_s_result_or_error():
    assert launch(2, share_outcomes) == 0


def hold_half(student, teacher):
    def in_layers(ranks):
        pair = paired(student, teacher, ranks=ranks)
        return sum(local(each).numel() for name, each in pair.named_parameters() if ".blocks." in name)

    whole = in_layers(Ranks(torch.device("cpu")))
    assert [in_layers(join_ranks(tensor)) / whole for tensor in (1, 2)] == pytest.approx([0.5, 0.5], abs=0.02)


def test_each_of_two_ranks_holds_half_of_both_models_layers(hybrid, tiny_llama):
    assert launch(2, hold_half, hybrid, tiny_llama) == 0


def test_the_command_runs_under_torchrun(tiny_llama, one_gdn, chats, tmp_path):
    settings = config(chats, stage("distill", 2))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings.model_dump(mode="json")))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["distill", one_gdn, tmp_path / "out", "--teacher", tiny_llama, "--config", tmp_path / "config.yaml"]
    done = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "-m", "regraft", *command, "--json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    alone = distill(one_gdn, tmp_path / "alone", teacher=tiny_llama, config=settings)
    assert json.loads(done.stdout)["trained_tokens"] == alone.trained_tokens  # printed once
    assert_same_training(tmp_path / "out", tmp_path / "alone", one_gdn)
