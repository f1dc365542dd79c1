"""Training layers whose KV heads have mixers of their own."""

import pytest
import torch

from regraft import distill
from regraft.execution.weights import load_model
from regraft.mixers.span import Span
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from regraft.training.config import SftStage
from regraft.training.defaults import given_config, with_defaults
from regraft.training.new_mixer import Projections
from regraft.training.parts import trained_parts
from regraft.training.ridge import Regression
from tests.tiny import save_tiny_llama
from tests.training.cases import WINDOW, assert_same_training, config, convert, stage, weights
from tests.training.processes import launch, run_all, run_until_killed

GDN = {"type": "gdn"}
# Two ranks divide the groups of two KV heads, and neither those of one nor those of three.
GROUPS = [
    {"0, 2": WINDOW, "3": GDN},  # groups 0 and 2; group 1 is the teacher's
    {"0": {"type": "kda"}, "1..3": WINDOW},
    {"1, 2": {"type": "mamba", "add_linear_biases": True}},  # group 1
    {"1": {}},  # only cut
]
NEW = {(0, 0), (0, 2), (1, 0), (1, 1), (2, 1)}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "attention_bias": True}
    folder = save_tiny_llama(tmp_path_factory.mktemp("teacher"), **sizes)
    model = load_model(folder, dtype=torch.float32)
    for block in model.blocks:
        block.mixer.o_proj.bias.normal_(std=0.2)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def student(teacher, tmp_path_factory):
    surgery = per_layer([{"type": "per_head", "kv_heads": groups} for groups in GROUPS])
    return convert(teacher, surgery, tmp_path_factory.mktemp("student") / "student")


def changed_groups(before, after):
    """As (layer, group)."""
    old = weights(before)
    names = (name.split(".") for name, weight in weights(after).items() if not weight.equal(old[name]))
    return {(int(name[3]), int(name[6])) for name in names if name[4:6] == ["mixer", "groups"]}


def test_each_stage_improves_the_new_groups_and_leaves_the_teachers_heads(teacher, student, chats, tmp_path):
    stages = stage("fit", 8), stage("align", 12), stage("distill", 8, mixer_rate=3e-3)
    summary = distill(student, tmp_path / "out", teacher=teacher, config=config(chats, *stages))
    kl = [summary.before.kl, *(each.held_out.kl for each in summary.stages)]
    assert kl[1] < 0.9 * kl[0] and kl[2] < kl[1] and kl[3] < kl[2], kl
    assert changed_groups(student, tmp_path / "out") == NEW
    assert summary.stages[0].trains.startswith("trains 3 of 4 mixers") and "KV heads" in summary.stages[0].trains


def test_a_stage_that_trains_mixers_trains_every_group(teacher, student, chats, tmp_path):
    distill(student, tmp_path / "out", teacher=teacher, config=config(chats, stage("distill", 1, train=["mixers"])))
    assert changed_groups(student, tmp_path / "out") == NEW | {(0, 1), (2, 0), (3, 0), (3, 1)}


def test_a_supernet_trains_it_as_one_choice_in_bfloat16(teacher, chats, tmp_path):
    mixers = {"attention": {}, "mixed": {"type": "per_head", "kv_heads": GROUPS[0]}}
    supernet = convert(teacher, per_layer([{"type": "stochastic", "mixers": mixers}] * 2), tmp_path / "supernet")
    settings = config(chats, stage("fit", 8), stage("align", 2), stage("distill", 2), dtype="bfloat16")
    summary = distill(supernet, tmp_path / "out", teacher=teacher, config=settings)
    assert summary.stages[-1].held_out.placements["mixed"].kl < 0.9 * summary.before.placements["mixed"].kl
    before, after = weights(supernet), weights(tmp_path / "out")
    changed = {tuple(name.split(".")[6:9]) for name in before if not before[name].equal(after[name])}
    assert changed == {("mixed", "groups", "0"), ("mixed", "groups", "2")}


def test_without_a_teacher_the_bounded_groups_are_new(student):
    architecture = open_model(student).architecture
    (parts,) = trained_parts([SftStage(tokens=64, train=["new_mixers"])], architecture, None, ())
    assert {part.layer: part.frozen for part in parts} == {0: (1,), 1: (), 2: (0,)}


def test_a_window_beside_full_attention_lengthens_the_rows(teacher):
    source = open_model(teacher).apply({"embeddings": {"max_position_embeddings": 4096}})
    windowed = source.apply(per_layer([{"kv_heads": {0: {"window_size": 700}}}]))
    config = with_defaults(given_config(None, (), None, None), None, windowed.architecture, source.architecture, 0)
    assert [stage.length for stage in config.stages] == [1400] * 3 and config.long_texts == 0.7


def test_the_fit_opens_the_gates_and_only_proposes_a_windows_projection(teacher, student, chats, tmp_path, monkeypatch):
    def solve(self, prior, real=Regression.solve):
        return real(self, prior) if len(prior) == 1 else (-3 * prior, 0.0)  # a gate has one row

    monkeypatch.setattr(Regression, "solve", solve)
    distill(student, tmp_path / "out", teacher=teacher, config=config(chats, stage("fit", 2)))
    assert changed_groups(student, tmp_path / "out") == {(0, 2), (1, 0), (2, 1)}
    name = "model.decoder.blocks.0.mixer.groups.2.in_proj_qkvz.weight"
    assert not weights(student)[name][-8:].any() and weights(tmp_path / "out")[name][-8:].all()


@torch.no_grad()
def test_a_groups_projection_is_solved_given_the_others(student):
    mixer = load_model(student, dtype=torch.float32).blocks[0].mixer
    torch.manual_seed(0)
    inputs, first = (torch.randn(8, 64, 32), Span.plain(8, 64)), (torch.arange(8) < 4)[:, None].expand(8, 64)
    target, wanted = mixer(*inputs), [member.output.weight.clone() for member in mixer.members]
    mixer.members[1].output.weight.normal_()

    def solved(target):
        projections = Projections(mixer.members, target.device)
        with projections.regressing(target, [first, ~first]):
            mixer(*inputs)
        return projections.solve([mixer.members[1]])

    assert solved(target) < 1e-4
    torch.testing.assert_close([member.output.weight for member in mixer.members], wanted, atol=1e-3, rtol=0)
    noise, bias = torch.randn_like(target), mixer.members[0].output.bias
    share = noise.square().sum() / (target + noise - bias).square().sum()
    assert solved(target + noise) == pytest.approx(float(share), rel=0.05)


def test_ranks_give_the_losses_and_updates_of_one_process(teacher, student, chats, tmp_path, subtests):
    stages = stage("fit", 2), stage("distill", 2), stage("distill", 2, train=["all"], optimizer="muon")
    layouts = {"alone": {}, "fsdp": {"activation_checkpointing": True}, "tensor": {"tensor_parallel": 2}}
    alone, *spread = (
        {
            "student": student,
            "out": tmp_path / name,
            "teacher": teacher,
            "config": config(chats, *stages, hardware=each),
        }
        for name, each in layouts.items()
    )
    distill(**alone)
    assert launch(2, run_all, spread) == 0
    for run in spread:
        with subtests.test(layout=run["out"].name):
            assert_same_training(run["out"], alone["out"], student)


def test_a_run_resumes_in_alignment_and_on_other_ranks(teacher, student, chats, tmp_path):
    settings = config(chats, stage("align", 4, layers=[0]), stage("distill", 4), held_out={"tokens": 0})
    run = {"student": student, "out": tmp_path / "out", "teacher": teacher}
    for ranks, update in [(1, 4), (2, 4)]:
        hardware = {"tensor_parallel": ranks, "save_minutes": 0}
        stopped = run | {"config": settings | {"hardware": hardware}}
        assert launch(ranks, run_until_killed, stopped, "regraft.training.optimizer:Optimizer", "step", update) != 0
    distill(**run, config=settings)
    distill(**run | {"out": tmp_path / "unbroken"}, config=settings)
    assert_same_training(run["out"], tmp_path / "unbroken", student)
