"""What one step computes, on models in memory."""

import pytest
import torch

from regraft.data.batches import IGNORED, Batch, Piece
from regraft.execution.weights import load_model
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from regraft.training.config import AlignStage, DistillStage, Hardware, Losses, TrainingConfig
from regraft.training.defaults import given_config, with_defaults
from regraft.training.optimizer import Optimizer, orthogonalise, rate_factor
from regraft.training.prediction import mean_losses
from tests.training.cases import paired, trained

REVERSE_KL = {"reverse_kl": 1.0}
EVERY_LOSS = dict.fromkeys(Losses.model_fields, 1.0)


def chat(reply, seed=0):
    tokens = torch.randint(3, 200, (6 + reply,), generator=torch.Generator().manual_seed(seed))
    return Piece.scoring_last(tokens.tolist(), reply)


def step(pair, batch, weights=EVERY_LOSS, **hardware):
    """The losses and the gradients."""
    pair.zero_grad()
    losses = mean_losses(pair, batch, weights, Hardware(**hardware))
    return losses, {each.name: each.tensor.grad for each in trained(pair)}


def assert_same_step(one, other):
    torch.testing.assert_close(one, other, rtol=1e-3, atol=1e-5)


@pytest.fixture(scope="module")
def pair(hybrid, tiny_llama):
    return paired(hybrid, tiny_llama, train=["all"])


@pytest.mark.parametrize("train", [["new_mixers"], ["all"]])
def test_a_step_is_that_of_a_plain_loop_over_the_models(one_gdn, tiny_llama, train):
    batch = Batch.from_rows([[chat(5), chat(9, seed=1)], [chat(12, seed=2)]])
    student, teacher = (load_model(each, dtype=torch.float32).cpu().requires_grad_() for each in (one_gdn, tiny_llama))
    outputs = []
    for block in (*student.blocks, *teacher.blocks):
        block.mixer.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    scored = batch.targets != IGNORED
    s, t = (
        model(batch.input_ids, position_ids=batch.position_ids).logits[scored].log_softmax(-1)
        for model in (student, teacher)
    )
    distances = [
        (ours - theirs.detach()).norm(dim=-1)[scored] for ours, theirs in zip(outputs[:4], outputs[4:], strict=True)
    ]
    expected = {"reverse_kl": (s.exp() * (s - t.detach())).sum(-1).mean(), "activations": torch.stack(distances).mean()}
    (expected["reverse_kl"] + 0.5 * expected["activations"]).backward()

    losses, gradients = step(paired(one_gdn, tiny_llama, train=train), batch, {"reverse_kl": 1, "activations": 0.5})
    assert_same_step(losses, {name: loss.item() for name, loss in expected.items()})
    assert_same_step(gradients, {name: student.get_parameter(name).grad for name in gradients})


def test_the_teacher_s_logits_at_masked_positions_do_not_matter(pair):
    batch = Batch.from_rows([[chat(4)]], length=14)
    before = step(pair, batch)

    def spoiled(mask):
        with pair.teacher.model.norm.register_forward_hook(lambda module, _, hidden: hidden + 9 * mask[..., None]):
            return step(pair, batch)

    assert_same_step(spoiled(batch.targets == IGNORED), before)
    assert spoiled(batch.targets != IGNORED)[0]["reverse_kl"] != pytest.approx(before[0]["reverse_kl"], rel=0.1)


def test_pads_change_nothing(pair):
    assert_same_step(*(step(pair, Batch.from_rows([[chat(4)]], length)) for length in (10, 30)))


def test_a_fully_masked_batch_gives_zeros(pair):
    losses, gradients = step(pair, Batch.from_rows([[chat(0)]]))
    assert set(losses.values()) == {0} and not any(gradient.any() for gradient in gradients.values())


def test_accumulation_and_recomputation_change_nothing(pair):
    batch = Batch.from_rows([[chat(2)], [chat(20, seed=1)]])
    whole = step(pair, batch)
    assert_same_step(step(pair, batch, micro_batch_tokens=1), whole)
    assert_same_step(step(pair, batch, activation_checkpointing=True), whole)


def test_packed_documents_train_as_if_apart(pair):
    first, second = chat(5), chat(8, seed=1)
    assert_same_step(*(step(pair, Batch.from_rows(rows)) for rows in ([[first, second]], [[first], [second]])))


def test_frozen_weights_are_held_once_and_only_trained_ones_are_fp32(supernet, tiny_llama):
    pair = paired(supernet, tiny_llama, torch.bfloat16)
    ours, theirs = {each.tensor for each in trained(pair)}, set(pair.teacher.parameters())
    assert set(pair.student.parameters()) == ours | theirs and not ours & theirs
    assert {each.dtype for each in ours} == {torch.float32} and {each.dtype for each in theirs} == {torch.bfloat16}


def test_layers_before_the_first_new_mixer_run_once_and_never_backward(one_gdn, tiny_llama):
    pair, passes = paired(one_gdn, tiny_llama), []
    for layer, block in enumerate(pair.teacher.blocks):
        block.mlp.register_forward_hook(lambda module, _, out, layer=layer: passes.append((layer, out.requires_grad)))
    step(pair, Batch.from_rows([[chat(4)]]), REVERSE_KL)
    assert passes == [(0, False), (1, False), (2, False), (3, False), (2, True), (3, True)]


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_an_unused_mixer_keeps_its_weights_and_its_optimiser_state(supernet, tiny_llama, kind):
    pair = paired(supernet, tiny_llama)
    for part in pair.trained:
        pair.student.get_submodule(part.name).open_gate(torch.ones(32))  # or only the gates would get a gradient
    stage = DistillStage(optimizer=kind, weight_decay=0.1)
    optimizer = Optimizer(trained(pair), {weight.name: 1e-2 for weight in trained(pair)}, stage, torch.float32)

    def train(placement):
        pair.student.set_placement(placement)
        step(pair, Batch.from_rows([[chat(9)]]), REVERSE_KL)
        optimizer.step(5, norm=1.0)
        return {w: [each.clone() for each in (w.tensor, *optimizer.state_dict(w).values())] for w in trained(pair)}

    before, after = train("window"), train("gdn")
    for weight in trained(pair):
        assert all(map(torch.equal, before[weight], after[weight])) == (weight.part.choice == "window"), weight.name


def test_gradients_are_clipped(one_gdn, tiny_llama):
    pair = paired(one_gdn, tiny_llama)
    optimizer = Optimizer(trained(pair), {w.name: 0.0 for w in trained(pair)}, DistillStage(clip=0.01), torch.float32)
    _, gradients = step(pair, Batch.from_rows([[chat(9)]]))
    optimizer.step(0, float(torch.nn.utils.get_total_norm(gradients.values())))
    assert float(torch.nn.utils.get_total_norm(gradients.values())) == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"warmup": 0}, [1, 0.75, 0.5, 0.25]),
        ({"warmup": 0.5}, [1 / 3, 2 / 3, 1, 0.5]),
        ({"warmup": 0, "hold": 0.5}, [1, 1, 1, 0.5]),
        ({"warmup": 1, "decay": "constant"}, [0.25, 0.5, 0.75, 1]),
        ({"warmup": 0, "decay": "cosine", "decay_to": 0.2}, [1, 0.883, 0.6, 0.317]),
    ],
)
def test_rates_warm_up_and_decay(settings, factors):
    stage = DistillStage(tokens=4096, **settings)
    assert [rate_factor(stage, step) for step in range(4)] == pytest.approx(factors, abs=1e-3)


@pytest.mark.parametrize("shape", [(8, 25), (25, 8)])
def test_muon_evens_out_singular_values_and_keeps_the_directions(shape):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    inner = u.T @ orthogonalise(u * torch.logspace(0, -1.5, 8) @ v, torch.float32) @ v.T  # 0.2 · √25 = 1
    torch.testing.assert_close(inner, torch.eye(8), atol=0.35, rtol=0)
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("tokens", [1, 100, 6000, 65_535, 65_536, 10**9])
def test_the_default_stages_spend_a_budget_and_no_more(tokens):
    stages = TrainingConfig().with_tokens(tokens).stages
    assert sum(each.tokens for each in stages) == tokens
    assert sum(each.steps * each.step_tokens for each in stages) <= max(tokens, 2)
    assert (stages[-1].type == "distill") == (tokens >= 65_536)


def test_a_small_alignment_gets_smaller_steps_rather_than_fewer():
    assert [AlignStage().with_tokens(tokens).steps for tokens in (4096, 16_384, 65_536)] == [32, 64, 128]


def test_a_length_that_was_asked_for_is_kept():
    assert AlignStage(length=2048).with_tokens(16_384).length == 2048


def test_the_default_rows_are_longer_than_a_new_window(tiny_llama):
    teacher = open_model(tiny_llama).apply({"embeddings": {"max_position_embeddings": 4096}})
    student = teacher.apply(per_layer([{"window_size": 700}, {"type": "gdn"}, None, None])).architecture
    default = given_config(None, (), None, None)
    assert with_defaults(default, None, student, student, earlier_rounds=0).stages == default.stages
    config = with_defaults(default, 30_000, student, teacher.architecture, earlier_rounds=0)
    assert [each.length for each in config.stages] == [1400] * 3
