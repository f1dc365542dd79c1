import math

import numpy as np
import pytest
import torch
from torch.nn.functional import nll_loss
from transformers import AutoModelForCausalLM

from regraft.data.batches import Batch, Piece
from regraft.errors import UserError
from regraft.evaluation import scoring
from regraft.evaluation.divergence import compare
from regraft.evaluation.estimates import difference, mean_per_token, proportion
from regraft.evaluation.scoring import score_spans
from regraft.execution.head import CHUNK_LOGITS
from regraft.execution.weights import load_model
from tests.tiny import save_tiny_llama


def tokens(count, seed):
    return torch.randint(3, 259, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def log_probs(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 259 * 7)


def test_packed_and_chunked_figures_equal_stock_models_run_on_each_document(student, teacher, tiny_llama, other_llama):
    documents = [(tokens(300, 0), 299), (tokens(20, 1), 5), (tokens(31, 2), 30)]
    pieces = [Piece.scoring_last(*document) for document in documents]
    found = compare(student, teacher, [Batch.from_rows([pieces[:1], pieces[1:]], 310)])

    ours, theirs = (
        torch.cat([log_probs(stock, ids)[-count:] for ids, count in documents])
        for stock in map(AutoModelForCausalLM.from_pretrained, (other_llama, tiny_llama))
    )
    targets = torch.tensor([token for ids, count in documents for token in ids[-count:]])
    kl = (theirs.exp() * (theirs - ours)).sum(-1)
    assert found.tokens == 334
    assert found.kl.value == pytest.approx(kl.mean().item(), rel=1e-4)
    assert found.kl.low < found.kl.value < found.kl.high
    assert found.agreement.value == pytest.approx((ours.argmax(-1) == theirs.argmax(-1)).float().mean().item())
    for perplexity, predicted in ((found.perplexity, ours), (found.teacher_perplexity, theirs)):
        assert math.log(perplexity.value) == pytest.approx(nll_loss(predicted, targets).item(), rel=1e-4)
    bands = [(band.start, band.end, band.tokens) for band in found.by_position]
    assert bands == [(0, 128, 163), (128, 256, 128), (256, 299, 43)]
    assert found.by_position[1].kl.value == pytest.approx(kl[128:256].mean().item(), rel=1e-4)
    assert found.by_position[1].kl.low is None  # one document gives no interval


def test_a_padded_head_changes_nothing(teacher, tmp_path):
    padded = load_model(save_tiny_llama(tmp_path, vocab_size=264), dtype=torch.float32)
    weights = teacher.state_dict()
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        weights[name] = torch.cat([weights[name], torch.ones(5, 32)])
    padded.load_state_dict(weights)
    found = compare(teacher, padded, [Batch.from_rows([[Piece.scoring_last(tokens(40, 0), 39)]])])
    assert found.kl.value < 1e-6 and found.agreement.value == 1


def test_a_training_model_is_left_training_and_a_broken_one_is_named(other_llama):
    model, batch = load_model(other_llama).train(), Batch.from_rows([[Piece.scoring_last(tokens(9, 0), 8)]])
    assert compare(model, None, [batch]).kl is None
    assert model.training
    with pytest.raises(UserError, match="nothing to measure"):
        compare(model, None, [Batch.from_rows([[Piece.scoring_last(tokens(9, 0), 0)]])])
    model.model.norm.weight.data[0] = math.nan
    with pytest.raises(UserError, match="not finite"):
        compare(model, None, [batch])


def test_spans_are_scored_as_if_each_were_run_alone(teacher, monkeypatch):
    monkeypatch.setattr(scoring, "_TOKENS_AT_ONCE", 70)
    start, other = tokens(30, 0), tokens(12, 1)
    best = int(log_probs(teacher, [*start, 0])[-1].argmax())
    spans = [([*start, 7], range(30, 31)), (other, range(1, 12)), ([*start, best], range(30, 31))]
    spans += [(other, range(3, 5)), (tokens(25, 2), range(9, 25))]
    totals, greedy = score_spans(teacher, spans)
    expected = [sum(log_probs(teacher, ids)[at - 1, ids[at]].item() for at in span) for ids, span in spans]
    assert totals.tolist() == pytest.approx(expected, rel=1e-4)
    assert greedy.tolist() == [False, False, True, False, False]


def test_wilsons_interval_has_its_known_values():
    assert (proportion(8, 10).low, proportion(8, 10).high) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert (proportion(0, 10).low, proportion(0, 10).high) == pytest.approx((0, 0.2775), abs=1e-4)


@pytest.mark.parametrize("documents", [2, 4, 30])
def test_intervals_cover_the_truth_though_a_documents_tokens_move_together(documents):
    generator = np.random.default_rng(0)
    lengths = generator.integers(80, 120, (1000, documents))
    means = generator.normal(5, 1, lengths.shape)
    estimates = [mean_per_token(mean * length, length) for mean, length in zip(means, lengths, strict=True)]
    assert np.mean([estimate.low < 5 < estimate.high for estimate in estimates]) == pytest.approx(0.95, abs=0.025)


def test_a_difference_counts_only_the_questions_on_which_models_part():
    theirs = [True] * 50 + [False] * 50
    lost_ten = difference([False] * 10 + theirs[10:], theirs, range(len(theirs)))
    assert lost_ten.value == -0.1 and lost_ten.low < -0.1 < lost_ten.high < 0
    assert proportion(40, 100).high > proportion(50, 100).low  # which separate intervals could not tell
