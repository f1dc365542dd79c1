"""Ranking KV heads or layers together for a recurrent mixer."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from regraft.data.sources import as_sources
from regraft.errors import UserError
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader
from regraft.perf.goal import Goal
from regraft.selection.config import SearchConfig
from regraft.selection.context import SearchContext
from regraft.selection.methods import gates
from regraft.selection.methods.estimates import fisher_tables
from regraft.selection.methods.sweeps import leave_one_out
from regraft.selection.problem import SearchProblem
from regraft.selection.result import Effort
from regraft.selection.saved import check_saved_search
from regraft.selection.scorer import Scorer
from regraft.surgery.blueprint import open_model

ROWS = {"length": 256, "texts": 1, "probes": 0, "long_probes": 1}

pytestmark = pytest.mark.usefixtures("untimed")


@pytest.fixture
def searching(recaller, chats, tmp_path):
    def make(folder="journal", streamed=False, method="heads", mixer="gdn", cache=0.55, **settings):
        teacher, data = open_model(recaller), as_sources([chats])
        settings = {"sample": ROWS, "check": ROWS, "fit_tokens": 512, "gate_tokens": 1024} | settings
        config = SearchConfig(method=method, mixers=({"type": mixer},), **settings)
        problem, loader = SearchProblem(teacher, teacher, Goal(cache=cache), config), Loader(teacher)
        loader.streamed = streamed
        tokenizer = AutoTokenizer.from_pretrained(recaller)
        return SearchContext(loader, problem, tokenizer, data, data, 0, Journal(tmp_path / folder)), problem

    return make


@pytest.mark.parametrize("streamed", [False, True])
def test_the_slopes_add_up_to_the_kl_of_the_real_hybrid(searching, streamed):
    context, _ = searching(streamed=streamed)
    (name,), rows = context.menu.names, context.gate_rows(2)[:1]
    recurrent, hybrid = np.array([1, 0, 0, 1, 0, 0, 0, 1]), gates.GatedHybrid(context, name)
    places, weights = np.polynomial.legendre.leggauss(4)
    slopes = [hybrid.slopes("", rows, recurrent * (place + 1) / 2) for place in places]

    layout = tuple(name if chosen else now for chosen, now in zip(recurrent, context.menu.present, strict=True))
    with torch.no_grad():
        measured = Scorer(context.model, rows, Effort()).score(context.loader.model(context.student(layout))).kl
    assert measured > 1e-5
    assert weights / 2 @ slopes @ recurrent == pytest.approx(measured, rel=0.02)


@pytest.fixture
def ranked(monkeypatch):
    """Rank units whose KL has these slopes. Each row, of text or a probe, is the function that gives its slopes."""

    def order(slopes, count, to_text, to_answers=0, probes=()):
        hybrid = SimpleNamespace(slopes=lambda label, rows, z: rows[0](z))
        monkeypatch.setattr(gates, "GatedHybrid", lambda *_: hybrid)
        context = SimpleNamespace(gate_rows=lambda fewest: [slopes] * fewest, gate_probes=lambda: probes)
        return gates._order(context, "gdn", count, to_text, np.zeros_like(to_text) + to_answers)

    return order


def test_of_two_heads_that_back_each_other_up_one_keeps_attention(ranked):
    """Alone, heads 0 and 1 are the cheapest. Together they cost more than any other."""
    alone = np.array([0.1, 0.2, 1, 2, 3, 4, 5, 6])

    def slopes(z):
        return 2 * alone * z + 12 * np.array([z[1], z[0], 0, 0, 0, 0, 0, 0])

    order = ranked(slopes, 5, alone)
    assert sorted(order) == list(range(8)) and set(order[:5]) == {0, 2, 3, 4, 5}
    needed_for_answers = 10.0 * (np.arange(8) == 2)
    assert ranked(slopes, 5, alone, needed_for_answers)[-1] == 2


def test_a_costly_head_is_not_taken_for_its_low_slope_at_a_small_share(ranked):
    """Head 7's error partly cancels those of the others, which is worth far less than its own damage."""
    alone = np.array([1, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 3.5])
    together = np.diag(2 * alone)
    together[7, :7] = together[:7, 7] = -1
    assert (together @ np.full(8, 0.25)).argmin() == 7
    assert set(ranked(lambda z: together @ z, 2, alone)[:2]) == {0, 1}


@pytest.mark.parametrize("probes", [1, gates.ROUNDS])
def test_a_unit_that_only_answers_need_keeps_attention(ranked, probes):
    on_text, on_answers = np.arange(1, 9) / 100, 3.0 * (np.arange(8) == 0)
    assert ranked(lambda z: on_text, 4, np.zeros(8))[:4] == [0, 1, 2, 3]
    assert ranked(lambda z: on_text, 4, np.zeros(8), probes=[lambda z: on_answers] * probes)[:4] == [1, 2, 3, 4]


@pytest.mark.parametrize("method", ["heads", "loo"])
def test_the_gates_read_the_answers_of_probes_if_the_sample_has_any(searching, method):
    context, problem = searching(method=method)
    probes = context.gate_probes()
    assert [probe.input_ids.shape[1] for probe in probes] == [256, 256] and problem.gate_tokens == 1024 + 2 * 256
    assert all(len(probe.answers) and torch.equal(probe.text, probe.answers) for probe in probes)

    assert searching("text", method=method, sample=ROWS | {"long_probes": 0})[0].gate_probes() == []


def test_the_ranking_is_one_more_table_and_is_stored(searching, tmp_path):
    context, problem = searching()
    together, alone, *_ = fisher_tables(context, problem)
    assert together.name == "heads ranked together"
    assert sorted(together.damage[:, 1]) == sorted(alone.damage[:, 1])
    assert together.damage[:, 1].argsort().tolist() == context.journal.read("order-0-4-1024")
    assert all(table.name.startswith("answers") for table in fisher_tables(*searching("off", gate_tokens=0)))

    assert "order-0-4-1024.json" in map(str, check_saved_search(tmp_path / "journal", problem))
    context.journal.write("order-0-4-1024", [0, 1, 2, 3, 4, 5, 6, 6])
    with pytest.raises(UserError, match=r"order-0-4-1024\.json"):
        check_saved_search(tmp_path / "journal", problem)


def test_a_stored_search_ranks_again_for_another_aim(searching, tmp_path):
    for cache in 0.55, 0.8:
        fisher_tables(*searching(cache=cache))
    stored = sorted(path.stem for path in (tmp_path / "journal").glob("order-*"))
    assert stored == ["order-0-2-1024", "order-0-4-1024"]


def test_leave_one_out_ranks_its_layers_together_only_if_asked(searching, tmp_path):
    context, problem = searching(method="loo", mixer="mamba")
    together, alone = leave_one_out(context, problem)
    assert (together.name, alone.name) == ("layers ranked together", "loo")
    assert "dealt out" in together.meaning and "dealt out" not in alone.meaning
    assert together.damage[:, 1].argsort().tolist() == context.journal.read("order-0-2-1024")
    assert "order-0-2-1024.json" in map(str, check_saved_search(tmp_path / "journal", problem))

    (published,) = leave_one_out(*searching("off", method="loo", mixer="mamba", gate_tokens=None))
    assert published.damage.tolist() == alone.damage.tolist()
