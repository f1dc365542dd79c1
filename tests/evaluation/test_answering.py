"""Requests that share a prefix: the same responses as each would get alone, for far fewer tokens."""

import os
import random
import time
from dataclasses import replace

import pytest
import torch

from regraft.checkpoint.reader import locate
from regraft.evaluation.prefixes import text_groups
from regraft.evaluation.requests import Passage, Prompt, Reply
from regraft.evaluation.respondent import Respondent
from regraft.execution.opening import in_own_class
from regraft.execution.weights import Loader, load_model
from regraft.mixers.attention.spec import AttentionSpec
from regraft.model.decoding import complete
from regraft.plan.cache_flags import FP8, INT4
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from tests.tiny import save_tiny_llama

WINDOW = {"type": "attention", "window_size": 16, "sink_tokens": 4}
SPLIT = {"type": "per_head", "kv_heads": {0: WINDOW}}
MIXED = per_layer([SPLIT, None, {"type": "gdn"}, {"cache": AttentionSpec.examples["compressed"]["cache"]}])
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 300}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


def tokens(count, seed):
    return random.Random(seed).choices(range(3, 259), k=count)


class Watched:
    """Counts the real tokens that a model is fed. Unless `pads_anywhere`, it refuses pads as a stock class would."""

    def __init__(self, model, pads_anywhere=True):
        self._model, self.pads_anywhere, self.fed, self.passes = model, pads_anywhere, 0, 0

    def __getattr__(self, name):
        return getattr(self._model, name)

    def head_inputs(self, ids, mask=None, *, cache):
        self._note(ids, mask, cache)
        return self._model.head_inputs(ids, mask, cache=cache)

    def last_logits(self, ids, mask=None, *, cache):
        self._note(ids, mask, cache)
        return self._model.last_logits(ids, mask, cache=cache)

    def _note(self, ids, mask, cache):
        self.fed, self.passes = self.fed + (ids.numel() if mask is None else int(mask.sum())), self.passes + 1
        if not self.pads_anywhere and mask is not None and not mask.all():
            assert not cache.columns and mask[:, -1].all() and (mask.int().diff() >= 0).all()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return open_model(save_tiny_llama(tmp_path_factory.mktemp("long_llama"), max_position_embeddings=4096))


@pytest.fixture(scope="module")
def plain(source):
    return load_model(source, dtype=torch.float32)


def nested_prompts():
    """A system prompt before two manuals and a note, each with its questions, and prompts that share nothing."""
    system, texts = tokens(300, 0), [(tokens(400, 1), 9), (tokens(270, 2), 3), (tokens(20, 3), 2), ([], 2)]
    asked = [system + text + tokens(1 + 5 * n, 10 + n + len(text)) for text, count in texts for n in range(count)]
    return [*asked, asked[0], asked[1][:-3], tokens(1200, 4), tokens(1000, 5), tokens(5, 6)]


@torch.no_grad()
def log_probabilities(model, passage):
    predicted = model(torch.tensor([passage.tokens])).logits[0].log_softmax(-1)
    return torch.stack([predicted[at - 1, passage.tokens[at]] for at in passage.scored])


@pytest.mark.parametrize(("surgery", "pads_anywhere"), [(None, True), (None, False), (MIXED, True)])
def test_responses_are_those_that_each_request_gets_alone(source, surgery, pads_anywhere):
    model = load_model(source.apply(surgery) if surgery else source, dtype=torch.float32)
    model.generation_config.repetition_penalty = 1.3
    texts = nested_prompts()
    prompts = [Prompt(text, 2 + number % 5) for number, text in enumerate(texts)]
    passages = [Passage(text, range(max(len(text) - 50, 1), len(text))) for text in texts[::3] + texts[-3:]]
    found = Respondent(Watched(model, pads_anywhere), "model").respond([*prompts, *passages], (), "")
    for prompt, reply in zip(prompts, found, strict=False):
        assert [reply.tokens] == complete(model, [prompt.tokens], prompt.max_new_tokens, stop=())
    for passage, scores in zip(passages, found[len(prompts) :], strict=True):
        torch.testing.assert_close(scores, log_probabilities(model, passage), atol=5e-3, rtol=0)


@pytest.mark.parametrize("longrope", [False, True])
def test_a_stock_class_replies_as_it_does_to_each_prompt_alone(tmp_path, longrope):
    rope = {"rope_parameters": LONGROPE} if longrope else {}
    stock = in_own_class(locate(save_tiny_llama(tmp_path, max_position_embeddings=2048, **rope)))
    model, texts = Loader(stock, torch.float32).decoder(stock), [*nested_prompts()[9:], tokens(285, 0) + [7] * 5]
    found = Respondent(model, "model").respond([Prompt(text, 3) for text in texts], (), "")
    assert [reply.tokens for reply in found] == [complete(model, [text], 3, stop=())[0] for text in texts]


def test_a_question_may_cross_longropes_switch(tmp_path):
    folder = save_tiny_llama(tmp_path, rope_parameters=LONGROPE)
    model, texts = load_model(folder, dtype=torch.float32), [tokens(285, 0) + tokens(count, count) for count in (2, 20)]
    found = Respondent(model, "model").respond([Prompt(text, 6) for text in texts], (), "")
    assert [reply.tokens for reply in found] == [complete(model, [text], 6, stop=())[0] for text in texts]


@pytest.mark.parametrize("pads_anywhere", [True, False])
def test_each_prefix_is_read_once_and_its_replies_are_written_together(plain, pads_anywhere):
    system, manuals = tokens(500, 0), [tokens(1000, 1), tokens(900, 2)]
    texts = [system + manual + tokens(10 + n % 3, 10 + n) for manual in manuals for n in range(25)]
    writer, scorer = Watched(plain, pads_anywhere), Watched(plain, pads_anywhere)
    Respondent(writer, "model").respond([Prompt(text, 4) for text in texts], (), "")
    choices = [Passage([*text, letter], range(len(text), len(text) + 1)) for text in texts for letter in (5, 6, 7)]
    Respondent(scorer, "model").respond(choices, (), "")
    assert 2400 < writer.fed <= 2400 + 50 * 16 and writer.passes < 20
    assert 2400 < scorer.fed <= 2400 + 150 * 12 and scorer.passes < 10


@torch.no_grad()
def test_rows_that_branch_from_a_long_one_hold_its_keys_once(plain):
    cache = plain(torch.tensor([tokens(1000, 0)])).cache
    branch = cache.branch([0] * 20)
    plain(torch.tensor([tokens(5, row) for row in range(20)]), cache=branch)
    assert cache.shared_bytes == cache.nbytes and branch.nbytes < 2 * cache.nbytes and cache.longest == 1000


def test_batches_stay_within_memory(source, monkeypatch):
    model, rows = load_model(source.apply(per_layer([WINDOW | {"window_size": 600}] * 4)), dtype=torch.float32), []
    one_row = model.architecture.cache_bytes(520, 4)
    monkeypatch.setenv("REGRAFT_MEMORY", f"{5 * 4 * one_row // 1000 + 1}KB")
    watched = Watched(model)
    watched.last_logits = lambda ids, mask, cache: rows.append(len(ids)) or model.last_logits(ids, mask, cache=cache)
    Respondent(watched, "model").respond([Prompt(tokens(500, 0) + tokens(19, n), 1) for n in range(1, 11)], (), "")
    assert sorted(rows) == [2, 4, 4]


def test_long_replies_start_together_and_some_wait_when_memory_runs_out(plain, monkeypatch):
    room = 4 * plain.architecture.cache_bytes(600, 4)
    monkeypatch.setenv("REGRAFT_MEMORY", f"{5 * room // 1000 + 1}KB")
    watched, held = Watched(plain), []

    def last_logits(ids, mask, cache):
        held.append((len(ids), len(ids) * plain.architecture.cache_bytes(cache.longest, 4)))
        return plain.last_logits(ids, mask, cache=cache)

    watched.last_logits = last_logits
    prompts = [Prompt(tokens(5 + n, n), 900, lambda reply, n=n: len(reply) == 880 + n) for n in range(4)]
    found = Respondent(watched, "model").respond(prompts, (), "")
    assert held[0][0] == 4 and max(size for _, size in held) <= room
    alone = complete(plain, [prompt.tokens for prompt in prompts], 900, stop=())
    assert [reply.tokens for reply in found] == [reply[: 880 + n] for n, reply in enumerate(alone)]
    assert all(len(reply.likeliest) == len(reply.tokens) for reply in found)


def test_questions_are_grouped_by_their_text_and_not_by_what_all_share():
    system, questions = tokens(2000, 0), [tokens(10, seed) for seed in range(10, 13)]
    groups = text_groups([system + tokens(300, text) + question for text in (1, 2) for question in questions])
    assert groups == [groups[0]] * 3 + [groups[3]] * 3 and groups[0] != groups[3]
    assert len(set(text_groups([system + question for question in questions]))) == 3


def test_a_reply_follows_the_teachers_through_a_near_tie_only():
    teacher = Reply([1, 2], [{1: -0.1}, {2: -0.7, 3: -1.0, 4: -3.0}])
    assert [Reply([1, token], []).follows(teacher) for token in (2, 3, 4, 5)] == [True, True, False, False]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "regraft" / "replies"


REQUESTS = [Prompt(tokens(30, 0), 6), Prompt(tokens(40, 1), 6), Passage(tokens(20, 2), range(5, 20), hidden=True)]


def asked_of(respondent, requests=REQUESTS):
    """The responses as lists, and whether the model ran."""
    watched = Watched(respondent.model)
    found = replace(respondent, model=watched).respond(requests, (), "")
    return [each.tolist() if isinstance(each, torch.Tensor) else each for each in found], watched.fed > 0


def test_stored_responses_are_reused_only_by_the_same_model_and_settings(source, plain, other_llama, student, store):
    respondent = Respondent.of(source, plain, "teacher")
    first, _ = asked_of(respondent)
    assert asked_of(respondent) == (first, False)
    assert asked_of(respondent, [Prompt(REQUESTS[0].tokens, 2)]) == ([Reply(*(each[:2] for each in first[0]))], False)
    assert asked_of(respondent, [Prompt(REQUESTS[0].tokens, 7)])[1]

    penalised = load_model(source, dtype=torch.float32)
    penalised.generation_config.repetition_penalty = 2.0
    others = [
        respondent.with_flag(FP8),
        respondent.with_flag(INT4),
        Respondent.of(open_model(other_llama), student, ""),
    ]
    others += [Respondent.of(source, each, "") for each in (penalised, load_model(source, dtype=torch.bfloat16))]
    assert all(asked_of(each)[1] for each in others)
    assert all(not path.stat().st_mode & 0o077 for path in store.rglob("*"))


def test_a_damaged_or_swapped_file_counts_as_missing(source, plain, store):
    respondent = Respondent.of(source, plain, "teacher")
    expected, _ = asked_of(respondent)
    one, other, third = sorted(store.glob("*/*"))
    contents = [path.read_bytes() for path in (one, other, third)]
    one.write_bytes(contents[1])
    other.write_bytes(contents[1][:-3] + b"777")
    third.write_bytes(b"")
    assert asked_of(respondent) == (expected, True) and asked_of(respondent) == (expected, False)


def test_a_stopped_run_resumes_and_old_responses_are_deleted(source, plain, store):
    def interrupt(reply):
        if len(reply) == 4:
            raise KeyboardInterrupt

    (stale := store / "stale").mkdir(parents=True)
    os.utime(stale, (0, time.time() - 40 * 24 * 3600))
    respondent, quick = Respondent.of(source, plain, "teacher"), Prompt(tokens(30, 0), 2)
    with pytest.raises(KeyboardInterrupt):
        respondent.respond([quick, Prompt(tokens(30, 1), 6, interrupt)], (), "")
    assert not asked_of(respondent, [quick])[1] and not stale.exists()


def test_a_store_that_cannot_be_written_costs_only_time(source, plain, store):
    store.parent.write_text("a file in the folder's place")
    assert asked_of(Respondent.of(source, plain, "teacher")) == asked_of(Respondent(plain, "teacher"))
