"""The long-context suite on tiny models."""

import json
import os
import random
import re
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

import regraft
from regraft.data.facts import Question
from regraft.evaluation.estimates import clustered_ratio
from regraft.evaluation.long import suite
from regraft.evaluation.long.contexts import Context, Prompt
from regraft.evaluation.long.key_tokens import ScoredTail
from regraft.evaluation.long.results import Item, Job, JobResult, summary
from regraft.evaluation.long.suite import fork, greedy, prefill
from regraft.evaluation.sizes import LongSuite
from regraft.evaluation.summary import summarise
from regraft.execution.weights import load_model
from regraft.mixers.state import MixerState
from regraft.model.decoding import complete
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from tests.tiny import save_tiny_llama
from tests.training.processes import launch

WINDOW = {"type": "attention", "window_size": 16, "sink_tokens": 4}
MIXED = per_layer([WINDOW, None, {"type": "gdn"}, None])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def hybrid(tiny_llama):
    return load_model(open_model(tiny_llama).apply(MIXED), dtype=torch.float32)


def tokens(count, seed):
    return random.Random(seed).choices(range(3, 259), k=count)


def cached(model, context):
    return prefill(model, Context(context, [], [Prompt(None, [0] * 20, [], 20)]))[0]


def check_questions(model, context, questions):
    """After one prefill, and whatever the draft, each reply is that of the whole text on its own."""
    cache = cached(model, context)
    for question in questions:
        (expected,) = complete(model, [context + question], 10, stop=())
        for draft in ([], expected[:6], [*expected[:3], 0, 0], [0]):
            written = greedy(model, cache, question, draft)
            assert [next(written) for _ in expected] == expected


def test_questions_leave_no_trace_in_the_cache(hybrid):
    check_questions(hybrid, tokens(100, 0), [tokens(20, 1), tokens(7, 2)])


def test_nor_does_one_that_crosses_longropes_switch(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 64}
    folder = save_tiny_llama(tmp_path, rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **factors})
    check_questions(load_model(folder, dtype=torch.float32), tokens(50, 0), [tokens(20, 1), tokens(2, 2)])


@dataclass
class Nest(MixerState):
    groups: list = field(default_factory=list)


def test_a_fork_copies_all_but_full_attention_however_deep_it_lies(hybrid):
    cache = cached(hybrid, tokens(100, 0))
    cache.states = [Nest(cache.states)]
    ours, theirs = (each.states[0].tensors() for each in (cache, fork(cache)))
    shared = {name for name in ours if ours[name].data_ptr() == theirs[name].data_ptr()}
    assert shared == {f"groups.{layer}.{name}" for layer in (1, 3) for name in ("keys", "values")}


def copy_from_cache(model, cache, prompt, chat, stop):
    """A perfect reader of what the first layer has kept, whose values depend on nothing but their tokens."""
    block, state = model.blocks[0], cache.states[0]
    table = block.mixer.v_proj(block.mixer_input(model.model.embed(torch.arange(model.config.vocab_size))))
    values = state.read(cache.longest)[1][0].transpose(0, 1).flatten(1)
    held = chat.reply_text([], torch.cdist(values, table).argmin(1).tolist(), stop)[0]
    return " ".join(answer for answer in prompt.question.answers if answer in held)


def test_a_window_loses_the_answers_that_have_left_it(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(suite, "ask", copy_from_cache)
    teacher = open_model(save_tiny_llama(tmp_path, num_hidden_layers=1, max_position_embeddings=4096))
    windowed = teacher.apply(per_layer([WINDOW | {"window_size": 1000}]))
    models = (load_model(each, dtype=torch.float32) for each in (windowed, teacher))
    results = suite.measure_long_suite(*models, tokenizer, LongSuite(lengths=(1200, 4096)), 0)
    near, far = results["long_suite"]["by_length"]
    assert near["teacher_score"]["value"] == far["teacher_score"]["value"] == 1
    assert (near["kept"]["value"], near["lost"], near["gained"]) == (1, 0, 0)
    assert 0.1 < far["kept"]["value"] < far["kept"]["high"] < 0.7 and far["lost"] > 20 and far["gained"] == 0
    assert all(near["texts"][kind]["kl"]["value"] < 1e-6 < text["kl"]["value"] for kind, text in far["texts"].items())
    assert re.search(r"All tasks \(\d+\) +100% .* 100% .* keeps 100.0% \[.*\]; 0 lost, 0 gained", summarise(results))


def test_key_tokens_are_those_that_the_teacher_knows_only_from_far_back(student, tmp_path, monkeypatch):
    monkeypatch.setattr("regraft.evaluation.long.key_tokens.BLOCK_TOKENS", 16)
    teacher = load_model(save_tiny_llama(tmp_path, initializer_range=0.5), dtype=torch.float32)
    text = tokens(96, 0)
    text += complete(teacher, [text], 32, temperature=1.0, stop=())[0]
    context = Context(text, [range(2, 100), range(104, 128)], [])
    tail = ScoredTail(context, blocks=2)
    found = tail.figures([student, teacher], [tail.predicting(prefill(m, context)[1]) for m in (student, teacher)], [1])

    def predicted(model, before):
        return model(torch.tensor([before])).logits[0, -1].log_softmax(-1)

    kls, key_kls = [], []
    for at in [*range(96, 100), *range(104, 128)]:
        ours, theirs = predicted(student, text[:at]), predicted(teacher, text[:at])
        short = predicted(teacher, [1, *text[at // 16 * 16 - 16 : at]])
        kls.append(float((theirs.exp() * (theirs - ours)).sum()))
        key_kls += kls[-1:] * bool(theirs[text[at]] - short[text[at]] > 2 and theirs[text[at]] > -2)
    assert 0 < len(key_kls) < len(kls)
    for sums, expected in zip(found, (kls, key_kls), strict=True):
        assert (sums[0], sums[3]) == pytest.approx((len(expected), sum(expected)), rel=1e-3)


def test_shares_and_changes_are_counted_by_answer():
    job, question = Job("filler", 1000, 1, 0), Question("multivalue", "?", ("a", "b", "c", "d"))
    items = [Item(job, question, "a d", "a b c"), Item(job, question, "a", "a b c")]
    found = summary([JobResult(job, items, None)])
    assert (found["score"]["value"], found["teacher_score"]["value"]) == (3 / 8, 6 / 8)
    assert (found["kept"], found["lost"], found["gained"]) == ({"value": 0.5, "low": None, "high": None}, 4, 1)
    assert summary([JobResult(job, items[:1], None)])["kept"] is None


@pytest.mark.parametrize("rounds", [1, 3])
def test_the_interval_holds_when_the_answers_of_a_context_are_lost_together(rounds):
    generator, covered = np.random.default_rng(0), []
    clusters = [(haystack, number) for haystack in range(8) for number in range(rounds) for _ in range(30)]
    for _ in range(200):
        theirs = generator.random(len(clusters)) < 0.7
        ours = theirs & (generator.random(len(clusters)) < generator.beta(2, 1, 8 * rounds).repeat(30))
        found = clustered_ratio(ours * 1.0, theirs * 1.0, clusters)
        covered.append(found.low < 2 / 3 < found.high)
    assert 0.9 <= np.mean(covered) < 0.995


def test_pairing_narrows_the_interval_but_agreement_does_not_close_it():
    scores, clusters = [1.0, 0.0] * 200, [(0, number % 8) for number in range(400)]
    found = clustered_ratio(scores, scores, clusters)
    assert found.value == 1 and 0.98 < found.low < 0.99


def test_the_command_runs_just_the_suite_at_the_lengths_given(cli, other_llama):
    status, out, _ = cli(
        "eval", other_llama, "--teacher", other_llama, "--task", "long=450,512", "--limit", 9, "--json"
    )
    results = json.loads(out)
    assert status == 0 and set(results) == {"long_suite", "seconds"}
    assert [at["length"] for at in results["long_suite"]["by_length"]] == [450, 512]
    assert all(each["reply"] == each["teacher_reply"] for each in results["long_suite"]["replies"])
    assert all(text["kl"]["value"] == 0 for text in results["long_suite"]["by_length"][1]["texts"].values())
    assert "the teacher finds too few answers for a share; 0 lost, 0 gained" in summarise(results)


def test_it_runs_without_a_teacher_and_is_left_out_where_nothing_fits(cli, other_llama):
    status, out, _ = cli("eval", other_llama, "--task", "long", "--limit", 1)
    assert status == 0 and "perplexity on prose" in out and "lost" not in out
    status, out, err = cli("eval", other_llama, "--task", "long", "--context", 128)
    assert status == 0 and "no question fits in 128 tokens" in err


def measure(teacher, path, memory=None):
    os.environ.update({"REGRAFT_DTYPE": "float32"} | ({"REGRAFT_MEMORY": memory} if memory else {}))
    found = regraft.eval(open_model(teacher).apply(MIXED), teacher, tasks=["long"], limit=14)["long_suite"]
    path.with_suffix(f".{os.environ['RANK']}").write_text(json.dumps(found))


def test_two_ranks_with_streamed_weights_get_the_result_of_one(tiny_llama, tmp_path):
    assert launch(1, measure, tiny_llama, tmp_path / "alone") == 0
    assert launch(2, measure, tiny_llama, tmp_path / "shared", "100KB") == 0
    alone, *shared = (json.loads((tmp_path / name).read_text()) for name in ("alone.0", "shared.0", "shared.1"))
    assert alone["contexts"] == 3 and shared == [alone, alone]
