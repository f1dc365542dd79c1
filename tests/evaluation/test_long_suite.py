"""The long-context suite on tiny models."""

import json
import os
import random
from dataclasses import dataclass, field

import pytest
import torch

import regraft
from regraft.evaluation.long.contexts import Context
from regraft.evaluation.long.key_tokens import ScoredTail
from regraft.evaluation.requests import Passage
from regraft.evaluation.respondent import Respondent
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


@dataclass
class Nest(MixerState):
    groups: list = field(default_factory=list)


def test_a_fork_copies_all_but_full_attention_however_deep_it_lies(hybrid):
    cache = hybrid(torch.tensor([tokens(100, 0)])).cache
    cache.states = [Nest(cache.states)]
    ours, theirs = (each.states[0].tensors() for each in (cache, cache.fork()))
    shared = {name for name in ours if ours[name].data_ptr() == theirs[name].data_ptr()}
    assert shared == {f"groups.{layer}.{name}" for layer in (1, 3) for name in ("keys", "values")}


def test_a_window_loses_the_answers_that_have_left_it(tmp_path, script):
    def copy_from_window(who, prompt):
        """A perfect reader of what the window holds, who goes on from the reply's opening."""
        held, _, opening = prompt[-(who.model.architecture.mixers[0].window_size or 9999) :].rpartition("assistant\n")
        cue = opening.removeprefix("The whole passage reads:\n\n")
        return f"{held.partition(cue)[2] if cue else ''}<|end|>"

    script(copy_from_window)
    teacher = open_model(save_tiny_llama(tmp_path, num_hidden_layers=1, max_position_embeddings=4096))
    windowed = teacher.apply(per_layer([WINDOW | {"window_size": 1200}]))
    results = regraft.eval(windowed, teacher, tasks=["long=1200,4096"], flags=False)
    near, far = results["long_suite"]["by_length"]
    assert (
        far["tasks"]["next_word"]["teacher_score"]["value"] == far["tasks"]["single_2"]["teacher_score"]["value"] == 1
    )
    assert (near["kept"]["value"], near["lost"], near["gained"], near["inside_windows"]) == (1, 0, 0, True)
    assert 0.1 < far["kept"]["value"] < far["kept"]["high"] < 0.7 and far["lost"] > 20 and far["gained"] == 0
    assert all(near["texts"][kind]["kl"]["value"] < 1e-6 < text["kl"]["value"] for kind, text in far["texts"].items())
    assert summarise(results).startswith("The model has lost its teacher’s answers.")


def test_key_tokens_are_those_that_the_teacher_knows_only_from_far_back(student, tmp_path, monkeypatch):
    monkeypatch.setattr("regraft.evaluation.long.key_tokens.BLOCK_TOKENS", 16)
    teacher = load_model(save_tiny_llama(tmp_path, initializer_range=0.5), dtype=torch.float32)
    text = tokens(96, 0)
    text += complete(teacher, [text], 32, temperature=1.0, stop=())[0]
    context = Context(text, [range(2, 100), range(104, 128)], [])
    tail = ScoredTail(context, blocks=2)
    passages = [Passage(text, tail.span, hidden=True)]
    hidden = [Respondent(each, "").respond(passages, (), "")[0] for each in (student, teacher)]
    found = tail.figures([student, teacher], hidden, Respondent(teacher, "").respond(tail.short_passages([1]), (), ""))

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
    os.environ["XDG_CACHE_HOME"] = str(path.with_suffix(".cache"))
    found = regraft.eval(open_model(teacher).apply(MIXED), teacher, tasks=["long"], limit=14, flags=False)["long_suite"]
    path.with_suffix(f".{os.environ['RANK']}").write_text(json.dumps(found))


def test_two_ranks_with_streamed_weights_get_the_result_of_one(tiny_llama, tmp_path):
    assert launch(1, measure, tiny_llama, tmp_path / "alone") == 0
    assert launch(2, measure, tiny_llama, tmp_path / "shared", "100KB") == 0
    alone, *shared = (json.loads((tmp_path / name).read_text()) for name in ("alone.0", "shared.0", "shared.1"))
    assert alone["contexts"] == 3 and shared[0] == shared[1] and shared[0]["replies"] == alone["replies"]
    assert shared[0]["by_length"][0]["kl"] == pytest.approx(alone["by_length"][0]["kl"], rel=1e-3)
