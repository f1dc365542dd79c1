"""Several ranks must do what one process does."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from regraft.errors import UserError
from regraft.mixers.registry import MIXERS
from regraft.surgery.placement import per_layer
from regraft.training.distill import distill
from regraft.training.ranks import on_first_rank
from tests.tiny import save_tiny_llama
from tests.training.cases import assert_same_figures, assert_same_training, config, convert, stage
from tests.training.processes import launch, run_all

EVERY_LOSS = {"reverse_kl": 1, "forward_kl": 0.5, "jensen_shannon": 0.5, "cross_entropy": 0.2, "activations": 0.1}
EVERY_MIXER = [example for kind, spec in MIXERS.items() if kind != "stochastic" for example in spec.examples.values()]
LAYOUTS = {"fsdp": (2, 1), "tensor": (2, 2), "both": (4, 2)}  # ranks, and tensor_parallel


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_llama, supernet, one_gdn, chats):
    """Every case in every layout, and alone. Three rows do not divide among two ranks, and one leaves a rank idle."""
    folder = tmp_path_factory.mktemp("ranks")
    deep = save_tiny_llama(
        folder / "deep", num_hidden_layers=len(EVERY_MIXER), mlp_bias=True, tie_word_embeddings=False
    )
    cases = {
        "every_mixer": (
            convert(deep, per_layer(EVERY_MIXER), folder / "every_mixer"),
            deep,
            [stage("fit", 2), stage("align", 2, rate_scale=0.1), stage("distill", 2, train=["all"], losses=EVERY_LOSS)],
            {},
        ),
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

    def planned(layout, hardware):
        return [
            {"student": student, "out": folder / layout / name, "teacher": teacher}
            | {"config": config(chats, *stages, hardware=hardware, **settings)}
            for name, (student, teacher, stages, settings) in cases.items()
        ]

    run_all(planned("alone", {}))
    for ranks in (2, 4):
        work = [
            run
            for layout, (count, tensor) in LAYOUTS.items()
            if count == ranks
            for run in planned(
                layout, {"tensor_parallel": tensor, "micro_batch_tokens": 128, "activation_checkpointing": ranks == 4}
            )
        ]
        assert launch(ranks, run_all, work) == 0
    return folder, {name: case[0] for name, case in cases.items()}


def test_every_layout_gives_the_losses_and_updates_of_one_process(runs, subtests):
    folder, students = runs
    for layout in LAYOUTS:
        for name in ("every_mixer", "supernet"):
            with subtests.test(layout=layout, case=name):
                assert_same_training(folder / layout / name, folder / "alone" / name, students[name])
        with subtests.test(layout=layout, case="bfloat16"):
            assert_same_figures(folder / layout / "bfloat16", folder / "alone" / "bfloat16", tolerance=0.05)


def share_outcomes():
    assert on_first_rank(lambda: os.environ["RANK"]) == "0"

    def refuse():
        raise UserError("no")

    with pytest.raises(UserError, match="no"):
        on_first_rank(refuse)


def test_all_ranks_get_the_first_rank_s_result_or_error():
    assert launch(2, share_outcomes) == 0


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
    assert json.loads(done.stdout)["tokens"] == alone.tokens  # printed once
    assert_same_training(tmp_path / "out", tmp_path / "alone", one_gdn)
