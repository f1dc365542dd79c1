"""The search by KV head, on a model in which one head alone looks far back."""

from itertools import product

import pytest
import torch
from transformers import AutoTokenizer

import regraft
from regraft.data.sources import as_sources
from regraft.errors import UserError
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader, load_model
from regraft.mixers.span import Span
from regraft.perf.goal import Goal
from regraft.selection.config import SearchConfig, window
from regraft.selection.context import SearchContext
from regraft.selection.methods import fisher
from regraft.selection.problem import SearchProblem
from regraft.selection.result import Effort
from regraft.selection.scorer import ScoredRow, Scorer
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from regraft.training.scorers import scorer_texts, unfitted_scorers, with_fitted_scorers
from tests.families import save_tiny_family

WINDOW, KEEPING = {"window_size": 32}, {"window_size": 16, "sink_tokens": 1, "kept_tokens": 48, "half_life": 4096}
ROWS = {"texts": 0, "probes": 0, "long_probes": 2}


pytestmark = pytest.mark.usefixtures("untimed")


def search(model, tmp_path, chats, mixers, cache=0.25, **settings):
    config = {"mixers": mixers, "sample": ROWS, "check": ROWS, "fit_tokens": 256, **settings}
    return regraft.search(model, tmp_path / "found", method="heads", cache=cache, data=[chats], config=config)


def in_one_head(layer, head, mixer):
    return {"decoder": {"layers": {str(layer): {"mixer": {"type": "per_head", "kv_heads": {str(head): mixer}}}}}}


@pytest.mark.parametrize("mixer", [{"window_size": 128}, KEEPING | {"window_size": 80}])
@torch.no_grad()
def test_the_estimate_is_near_the_measured_kl_of_each_head(recaller, mixer):
    teacher, ids = open_model(recaller), torch.randint(3, 259, (1, 400), generator=torch.Generator().manual_seed(0))
    model, row = load_model(teacher), ScoredRow(ids, torch.arange(400)[None], torch.arange(100, 399), torch.arange(0))
    changed = load_model(teacher.apply(per_layer([mixer] * 4)))
    estimates = torch.zeros(4, 2)
    for seed in range(8):
        for layer, each in enumerate(fisher.sensitivities(model, row, seed, recompute=seed % 2)):
            other = changed.blocks[layer].mixer
            estimates[layer] += each.of_windows(model.blocks[layer].mixer, other, [other.spec])[0, :, 0] / 299 / 8
    scorer = Scorer(model, [row], Effort())
    for layer, head in product([2, 3], range(2)):  # small errors, which no later layer averages over the tokens
        measured = scorer.score(load_model(teacher.apply(in_one_head(layer, head, mixer)))).kl
        assert 0.75 * measured < estimates[layer, head] < 1.25 * measured


@torch.no_grad()
def test_the_estimate_is_near_the_measured_kl_of_a_layer_with_sink_logits(recaller, tmp_path):
    teacher, tokenizer = open_model(recaller), AutoTokenizer.from_pretrained(recaller)
    config = SearchConfig(method="heads", mixers=[{"window_size": 128, "sink_logit": True}], fit_tokens=1024)
    problem = SearchProblem(teacher, teacher, Goal(cache=0.9), config)
    context = SearchContext(Loader(teacher), problem, tokenizer, (), (), 0, Journal(tmp_path))
    with torch.enable_grad():
        model, changed = load_model(teacher), load_model(context.fitted_by_unit("window 128+logit")).blocks[3]
    ids = torch.randint(3, 259, (1, 400), generator=torch.Generator().manual_seed(0))
    row, estimate = ScoredRow(ids, torch.arange(400)[None], torch.arange(100, 399), torch.arange(0)), 0
    for seed in range(8):
        *_, last = fisher.sensitivities(model, row, seed, recompute=False)
        estimate += float(last.of_mixers(model.blocks[3].mixer, [changed.mixer], 1)[0, 0, 0]) / 299 / 8
    assert estimate == pytest.approx(Scorer(model, [row], Effort()).score_swapped(model, {3: changed}).kl, rel=0.25)


def test_a_stock_target_gets_whole_layers_with_sink_logits(recaller, chats, tmp_path):
    config = {"mixers": [KEEPING, window(32), window(64)], "sample": ROWS, "check": ROWS, "fit_tokens": 512}
    flags = {"cache": 0.4, "target": "transformers", "data": [chats], "config": config}
    layers = regraft.search(recaller, tmp_path / "found", method="heads", **flags).chosen.layers
    assert layers.pop(1) == "attention" and set(layers) in ({"window 32+logit"}, {"window 64+logit"})


def test_a_fitted_scorer_keeps_the_tokens_that_a_head_looks_for(recaller, tmp_path):
    teacher, tokenizer = open_model(recaller), AutoTokenizer.from_pretrained(recaller)
    student, texts = teacher.apply(in_one_head(1, 0, KEEPING)), scorer_texts(tokenizer, 512, 4096, (), seed=0)
    fitted = with_fitted_scorers(Loader(teacher), student, teacher, texts, Journal(tmp_path))
    assert unfitted_scorers(student) and not unfitted_scorers(fitted)
    ids = torch.tensor([tokenizer("The number is 7171." + " And so on, and on." * 20).input_ids])
    row = ScoredRow(ids, torch.arange(ids.shape[1])[None], torch.arange(300, 350), torch.arange(0))
    scorer = Scorer(load_model(teacher), [row], Effort())
    before, after = (scorer.score(load_model(each)).kl for each in (student, fitted))
    assert after < before / 10


def test_distill_fits_the_scorers_that_surgery_left_at_zero(recaller, chats, tmp_path):
    student = open_model(recaller).apply(per_layer([None, KEEPING, None, None]))
    config = {"stages": [{"type": "distill", "tokens": 1024, "length": 256}], "generated": {"share": 0}}
    summary = regraft.distill(student, tmp_path / "out", teacher=recaller, data=[chats], config=config)
    assert summary.scorer_tokens == 1024 and not unfitted_scorers(open_model(tmp_path / "out"))


def test_distill_trains_kept_tokens_on_long_texts_though_the_data_is_short(recaller, chats, tmp_path):
    student = open_model(recaller).apply(per_layer([KEEPING | {"kept_tokens": 200}] * 4))
    options = {"teacher": recaller, "data": [chats], "tokens": 4096}
    default, without = (
        regraft.distill(
            student, tmp_path / str(share), config={"long_texts": share, "generated": {"share": 0}}, **options
        )
        for share in (None, 0)
    )
    assert default.before.kl > 1e-4 > without.before.kl


def test_a_relative_rate_moves_each_matrix_by_its_own_spread(recaller, chats, tmp_path):
    student = open_model(recaller).apply(per_layer([{"window_size": 4}, None, None, None]))
    stage = {"type": "distill", "tokens": 128, "length": 128, "relative_rate": 0.01, "warmup": 0, "decay": "constant"}
    config = {"stages": [stage], "generated": {"share": 0}}
    regraft.distill(student, tmp_path / "out", teacher=recaller, data=[chats], config=config)
    for name in (f"model.decoder.blocks.0.mixer.{letter}_proj.weight" for letter in "vo"):
        step = abs(open_model(tmp_path / "out").read(name) - student.read(name)).max()  # Adam's first is its rate
        assert step == pytest.approx(0.01 * student.read(name).std(), rel=0.02)


def test_only_the_head_that_recalls_keeps_full_attention(recaller, chats, tmp_path):
    result = search(recaller, tmp_path, chats, [WINDOW], cache=0.2)
    assert result.chosen.layers == ["window 32", "attention [0] + window 32 [1]", "window 32", "window 32"]
    assert result.chosen.cache_ratio <= 0.2 and max(range(4), key=result.layer_scores.__getitem__) == 1
    assert all(each.damage > 10 * result.chosen.damage for each in result.candidates if each.baseline)


def test_kept_tokens_stand_in_for_full_attention_when_there_is_no_room_for_it(recaller, chats, tmp_path):
    result = search(recaller, tmp_path, chats, [WINDOW, KEEPING], cache=0.08)
    assert result.chosen.layers[1].startswith("window 16+1 keeping 48 [0]") and "regraft distill" in result.notes[0]


def test_the_passes_do_not_grow_with_depth(recaller, chats, tmp_path):
    deep = open_model(recaller).apply({"decoder": {"num_blocks": 16}})
    assert search(deep, tmp_path, chats, [WINDOW, KEEPING]).effort.scored_tokens <= (2 + 8 * 2) * 512


@pytest.mark.parametrize(("cache", "is_fitted"), [(0.2, True), (0.99, False)])
def test_a_recurrent_mixer_is_fitted_only_where_it_could_win(recaller, chats, tmp_path, cache, is_fitted):
    mixers = [{"type": "gdn"}] if is_fitted else [{"window_size": 4}, {"type": "gdn"}]
    result = search(recaller, tmp_path, chats, mixers, cache)
    assert bool(result.effort.trained_tokens) == is_fitted and result.chosen.meets_goal
    assert not is_fitted or result.chosen.layers[1] == "attention [0] + gdn [1]"


@pytest.mark.parametrize("kind", ["gdn", "kda", "mamba", "mamba2"])
def test_a_recurrent_mixers_heads_are_cut_from_one_fit_and_add_up_to_it(recaller, chats, tmp_path, kind):
    teacher, config = open_model(recaller), SearchConfig(method="heads", mixers=[{"type": kind}], fit_tokens=256)
    problem = SearchProblem(teacher, teacher, Goal(cache=0.9), config)
    tokenizer = AutoTokenizer.from_pretrained(recaller)
    found = SearchContext(Loader(teacher), problem, tokenizer, as_sources([chats]), (), 0, Journal(tmp_path))
    present, hidden = problem.menu.present, torch.randn(1, 20, teacher.architecture.hidden_size)
    models = [found.student((*present[:head], kind, *present[head + 1 :])) for head in (0, 1)]
    first, second, whole, own = (
        found.loader.mixer(each, 0)(hidden, Span.plain(1, 20))
        for each in (*models, found.fitted_by_unit(kind), teacher)
    )
    torch.testing.assert_close(first + second, whole + own)
    assert not torch.allclose(first, own)


def test_a_recurrent_mixer_whose_sizes_suit_no_single_head_is_refused(recaller, chats, tmp_path):
    with pytest.raises(UserError, match="cannot be divided among a layer's 2 KV heads"):
        search(recaller, tmp_path, chats, [{"type": "gdn", "key_heads": 1}])


def test_heads_that_cannot_be_separated_are_chosen_by_layer(chats, tmp_path):
    result = search(save_tiny_family(tmp_path / "olmo", "olmo2"), tmp_path, chats, [WINDOW, KEEPING], cache=0.7)
    assert result.chosen.meets_goal and not any("[" in label for label in result.chosen.layers)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"cache": 25}, "between 0 and 1, such as 0.25"),
        ({"cache": 0.01}, "would keep less than 0.0"),
        ({"cache": 0.5, "speedup": 2}, "either --speedup or --cache"),
        ({"target": "transformers", "config": {"mixers": [KEEPING]}}, "cannot run kept tokens"),
    ],
)
def test_goals_that_cannot_be_met_are_refused(recaller, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        regraft.search(recaller, tmp_path / "found", method="heads", **flags)


@pytest.mark.parametrize("method", ["auto", "window", "uniform"])
def test_methods_by_layer_follow_a_cache_share_too(recaller, chats, tmp_path, method):
    config = {"mixers": [WINDOW], "sample": ROWS, "check": ROWS}
    result = regraft.search(recaller, tmp_path / "found", method=method, cache=0.6, data=[chats], config=config)
    assert 0.25 < result.chosen.cache_ratio <= 0.6
