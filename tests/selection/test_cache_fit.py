"""The fit of a compressed cache's scorers and transforms."""

import pytest
import torch
from transformers import AutoTokenizer

import regraft
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader, load_model
from regraft.kernels.streams.quantiser import rounded
from regraft.mixers.span import Span
from regraft.plan.cache_layout import mean_squared_error
from regraft.selection.result import Effort
from regraft.selection.scorer import ScoredRow, Scorer
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from regraft.training.cache_fit import transform
from regraft.training.caches import cache_texts, with_fitted_caches


def cache(kept, key_bits=8):
    heads = [{"kept": kept, "key_bits": key_bits, "value_bits": 8}]
    return {"cache": {"block": 16, "sinks": 1, "lifetimes": [16, 32, None], "heads": heads}}


def fitted(student, teacher, tokenizer, folder, context=512):
    texts = cache_texts(tokenizer, context, 4096, (), seed=0)
    return with_fitted_caches(Loader(teacher), student, teacher, texts, Journal(folder))


@pytest.mark.parametrize("size", [6, 64, 80, 96])
def test_the_transform_reaches_the_least_error_that_one_grid_allows(size):
    generator = torch.Generator().manual_seed(size)

    def skewed():
        axes = torch.linalg.qr(torch.randn(size, size, generator=generator))[0]
        return torch.randn(8000, size, generator=generator) * torch.logspace(0, -1, size) @ axes

    keys, queries = skewed(), skewed()
    covariance, cost = keys.T @ keys / 8000, queries.T @ queries / 8000
    (encoder,), (decoder,) = transform(covariance[None], cost[None])
    z = keys @ encoder
    error = rounded(z, 4) @ decoder - keys
    least = torch.linalg.eigvals(covariance @ cost).real.sqrt().sum() ** 2 / size * mean_squared_error(4)
    assert float(z.square().mean()) == pytest.approx(1, rel=1e-3)
    assert float((error @ cost * error).sum(1).mean()) < 1.1 * least


def test_the_transform_of_nothing_is_a_finite_pair_of_inverses():
    (encoder,), (decoder,) = transform(torch.zeros(1, 8, 8), torch.zeros(1, 8, 8))
    torch.testing.assert_close(encoder @ decoder, torch.eye(8))


def test_a_fitted_scorer_keeps_the_tokens_that_a_head_looks_for(recaller, tmp_path):
    teacher, tokenizer = open_model(recaller), AutoTokenizer.from_pretrained(recaller)
    student = teacher.apply(per_layer([None, cache([5, 5, 5]), None, None]))
    ids = torch.tensor([tokenizer("The 7171 it is." + " And so on, and on." * 20).input_ids])
    row = ScoredRow(ids, torch.arange(ids.shape[1])[None], torch.arange(300, 350), torch.arange(0))
    scorer = Scorer(load_model(teacher), [row], Effort())
    students = student, fitted(student, teacher, tokenizer, tmp_path)
    before, after = (scorer.score(load_model(each)).kl for each in students)
    assert after < before / 10


@torch.no_grad()
def test_keys_with_large_biases_are_rounded_as_well_far_past_the_calibration(recaller, tmp_path):
    longer = {"embeddings": {"max_position_embeddings": 100_000}}
    biased = open_model(recaller).apply(longer).apply(per_layer([{"add_linear_biases": True}] * 4))
    model = load_model(biased)
    model.blocks[0].mixer.k_proj.bias.view(2, -1)[:, 2:4] = 50  # channels that turn slowly
    model.save_pretrained(tmp_path / "biased")
    teacher, tokenizer = open_model(tmp_path / "biased"), AutoTokenizer.from_pretrained(recaller)
    student = fitted(teacher.apply(per_layer([cache([16] * 3, 4), None, None, None])), teacher, tokenizer, tmp_path)
    hidden = model.blocks[0].mixer_input(model.model.embed(torch.tensor(cache_texts(tokenizer, 512, 1024, (), 1)[:1])))

    def error(start):
        span = Span(start + torch.arange(hidden.shape[1])[None])
        ours, theirs = (each.blocks[0].mixer(hidden, span) for each in (load_model(student), model))
        return float((ours - theirs).norm() / theirs.norm())

    assert 0 < error(90_000) < min(2 * error(0), 0.05)


def test_distill_fits_the_caches_that_surgery_left_unfitted(recaller, chats, tmp_path):
    student = open_model(recaller).apply(per_layer([None, cache([8, 4, 2]), None, None]))
    config = {"stages": [{"type": "distill", "tokens": 1024, "length": 256}], "generated": {"share": 0}}
    summary = regraft.distill(student, tmp_path / "out", teacher=recaller, data=[chats], config=config)
    assert student.unfitted_caches == [1] and not open_model(tmp_path / "out").unfitted_caches
    assert 900 < summary.scorer_tokens <= 1024
