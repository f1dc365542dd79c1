"""Generation, search and evaluation on two ranks: each does about half, and both get the result of one."""

import json
import os
from collections import Counter
from unittest.mock import patch

import pytest

import regraft
from regraft.data import generation
from regraft.errors import UserError
from regraft.evaluation import divergence, recall
from regraft.evaluation.store import ResponseStore
from regraft.execution.ranks import on_first_rank, share, world_size
from regraft.selection.scorer import Scorer
from regraft.surgery.blueprint import open_model
from regraft.training.config import Generated
from tests.training.cases import ONE_GDN
from tests.training.processes import launch

WATCHED = {"write_round": generation._Author, "score_swapped": Scorer, "_per_token": divergence}
WATCHED |= {"score_spans": recall, "write": ResponseStore}
ROWS = {"length": 128, "texts": 1, "probes": 0}


def deal():
    def refuse(job):
        if job == 3:
            raise UserError("no")

    assert list(share(range(3), lambda job: (job, os.environ["RANK"], world_size()))) == [
        (0, "0", 1),
        (1, "1", 1),
        (2, "0", 1),
    ]
    assert on_first_rank(lambda: os.environ["RANK"]) == "0"
    with pytest.raises(UserError, match="no"):
        list(share(range(9), refuse))


def test_all_ranks_get_every_result_or_the_error():
    assert launch(2, deal) == 0


def work(teacher, folder):
    calls = Counter()
    for name, owner in WATCHED.items():

        def counted(*arguments, name=name, original=getattr(owner, name), **keywords):  # noqa: B008
            calls[name] += 1
            return original(*arguments, **keywords)

        patch.object(owner, name, counted).start()
    patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache"), REGRAFT_DTYPE="float32").start()
    patch.object(generation, "rows_at_once", lambda model, context: 4).start()
    patch("regraft.pipeline.search.time_against_teacher", lambda *_: (None, [])).start()
    patch("regraft.recipes.schedule._GENERATED_FOR_A_SEARCH", Generated(tokens=4096, share=0)).start()

    config = {"sample": ROWS, "check": ROWS, "fit_tokens": 256, "mixers": [{"type": "gdn"}, {"window_size": 16}]}
    found = regraft.search(teacher, folder / "found", method="auto", layers=2, config=config).to_json()
    figures = regraft.eval(open_model(teacher).apply(ONE_GDN), teacher, context=256, tokens=1024)
    del found["effort"]["seconds"], figures["seconds"]
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps([found, figures, calls]))


def test_two_ranks_divide_the_work_and_get_the_result_of_one(tiny_llama, tmp_path):
    assert [launch(ranks, work, tiny_llama, tmp_path / str(ranks)) for ranks in (1, 2)] == [0, 0]
    (*alone, whole), (*first, ours), (*second, theirs) = (
        json.loads((tmp_path / f"{name}.json").read_text()) for name in ("1/0", "2/0", "2/1")
    )
    assert alone == first == second
    for name in WATCHED:
        # Generation's last rounds each make up what the one before fell short by, so they run one at a time.
        least = 2 if name == "write_round" else whole[name] / 4
        assert ours[name] + theirs[name] == whole[name] and theirs[name] >= least, name
