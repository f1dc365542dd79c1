import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from regraft.execution.weights import load_model
from regraft.model.decoding import complete
from regraft.terminal import printable


@pytest.fixture(autouse=True)
def exact_arithmetic(monkeypatch):
    monkeypatch.setenv("REGRAFT_DTYPE", "float32")


def test_the_command_prints_the_stock_models_reply_as_text(cli, tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = AutoModelForCausalLM.from_pretrained(tiny_llama).generate(**inputs, max_new_tokens=30)
    expected = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).rstrip("\ufffd")
    status, out, _ = cli("generate", tiny_llama, "Hi", "--max-new-tokens", 30)
    assert expected and (status, out) == (0, printable(expected) + "\n")


@pytest.mark.parametrize(
    ("arguments", "message"), [([" "], "empty"), (["x" * 600], "no room"), (["x", "--temperature", "-1"], "at least")]
)
def test_bad_requests(cli, tiny_llama, arguments, message):
    status, out, err = cli("generate", tiny_llama, *arguments)
    assert (status, out) == (2, "") and message in err


def test_replies_that_stop_early_leave_the_others_alone(tiny_llama):
    model, prompts = load_model(tiny_llama), [[5, 6, 7], [9], [30, 31, 32, 33, 34]]
    whole = complete(model, prompts, 10, stop=())
    stop = whole[1][2]
    expected = [reply[: reply.index(stop) + 1] if stop in reply else reply for reply in whole]
    assert max(map(len, expected)) == 10 and complete(model, prompts, 10, stop=[stop]) == expected


def test_sampling_follows_the_models_odds_and_the_seed(tiny_llama):
    model, prompts = load_model(tiny_llama), [[5, 6]] * 2000
    drawn = complete(model, prompts, 1, temperature=0.3, seed=1)
    odds = (model(torch.tensor(prompts[:1])).logits[0, -1] / 0.3).softmax(-1)
    assert (torch.tensor(drawn).flatten().bincount(minlength=len(odds)) / 2000 - odds).abs().max() < 0.04
    assert drawn == complete(model, prompts, 1, temperature=0.3, seed=1) != complete(model, prompts, 1, temperature=0.3)
