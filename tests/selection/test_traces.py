"""A teacher that reasons is calibrated on its own traces too."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

import regraft
from regraft.data.prompt_texts import QUESTION_TOKENS, prompt_texts
from regraft.data.traces import Exchange, trace_text
from regraft.errors import UserError
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader, load_model
from regraft.perf.goal import Goal
from regraft.selection.config import SearchConfig
from regraft.selection.context import SearchContext
from regraft.selection.problem import SearchProblem
from regraft.selection.result import Effort
from regraft.selection.scorer import Scorer, calibration_row
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from tests.tiny import CHAT_TEMPLATE, save_tiny_llama, tiny_tokenizer

THINKING = CHAT_TEMPLATE + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"


pytestmark = pytest.mark.usefixtures("untimed")


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = save_tiny_llama(tmp_path_factory.mktemp("thinker"), max_position_embeddings=1024, num_hidden_layers=2)
    (folder / "chat_template.jinja").write_text(THINKING)
    return folder


def context_of(model, folder, **settings):
    teacher = open_model(model)
    problem = SearchProblem(teacher, teacher, Goal(cache=0.5), SearchConfig(method="heads", **settings))
    return SearchContext(Loader(teacher), problem, AutoTokenizer.from_pretrained(model), (), (), 0, Journal(folder))


def traces_in(rows):
    return {tuple(row.input_ids[0].tolist()) for row in rows if row.is_trace}


def test_other_traces_fill_the_table_than_those_that_judge(thinker, tmp_path):
    context = context_of(thinker, tmp_path, trace_tokens=100)
    scoring, checking = traces_in(context.scoring_rows), traces_in(context.checking_rows)
    assert len(scoring) == len(checking) == 3 and not scoring & checking
    assert 600 < context.effort.generated_tokens <= 1200
    assert traces_in(context_of(thinker, tmp_path, trace_tokens=100).scoring_rows) == scoring


def test_there_are_none_unless_the_teacher_reasons_and_they_are_wanted(thinker, tiny_llama, tmp_path):
    assert not traces_in(context_of(tiny_llama, tmp_path / "plain").scoring_rows)
    assert not traces_in(context_of(thinker, tmp_path / "off", trace_tokens=0).scoring_rows)


def test_easy_traces_do_not_hide_the_damage_to_other_texts(tiny_llama):
    teacher = open_model(tiny_llama)
    ids = torch.randint(3, 259, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    long, short = trace_text(ids[:10], ids[10:])._replace(kind="passages"), trace_text(ids[:10], ids[10:30])
    windowed = load_model(teacher.apply(per_layer([{"window_size": 32}] * 4)))
    alone, beside = (
        Scorer(load_model(teacher), list(map(calibration_row, texts)), Effort()).score(windowed)
        for texts in ([long], [long, short])
    )
    assert alone.kl > 0.01 and (beside.kl, beside.recall_kl) == pytest.approx((alone.kl, alone.recall_kl), rel=1e-3)


def test_a_long_reply_to_the_users_own_prompt_is_read_whole():
    trace = Exchange([5] * 20, [6] * (QUESTION_TOKENS + 500))
    first, second = prompt_texts(tiny_tokenizer(), [trace, Exchange([5] * 20 + [7], [8])])
    assert first.tokens == trace.prompt + trace.reply and first.answers[-1] == len(first.tokens) - 2
    assert second.tokens[-2:] == [7, 8]


def test_the_dry_run_counts_the_time_of_reasoning(thinker):
    thinking, direct = (
        regraft.retrofit(thinker, dry_run=True, device="h100", template_options={"enable_thinking": on})
        for on in (True, False)
    )
    assert thinking.device_seconds > direct.device_seconds


def test_a_finished_run_keeps_its_traces_for_the_next(thinker, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    rows = {"texts": 0, "probes": 0, "long_probes": 1}
    search = {"method": "heads", "sample": rows, "check": rows, "scorer_tokens": 1024, "trace_tokens": 150}
    report = {"lengths": [256], "tokens": 0, "long_texts": 0, "depths": 1, "replies": 0, "long_suite": {"questions": 0}}
    recipe.write_text(json.dumps({"steps": [{"search": search}], "report": report}))
    first = regraft.retrofit(thinker, out := tmp_path / "out", recipe=recipe, cache=0.4)
    second = regraft.retrofit(thinker, tmp_path / "smaller", recipe=recipe, cache=0.3, reuse=out)
    assert first.generated_tokens > 0 and second.generated_tokens == 0

    shutil.copytree(out, damaged := tmp_path / "damaged")
    (damaged / "search/traces.json").write_text("[[[5], [100000]]]")
    with pytest.raises(UserError, match=r"traces\.json is damaged"):
        regraft.retrofit(thinker, tmp_path / "third", recipe=recipe, cache=0.3, reuse=damaged)
