"""Retrofitted models answer an OpenAI client, and agree with our float32 about as well as their teacher does."""

import numpy as np
import pytest
import torch

from regraft.execution.weights import load_model
from regraft.exporters.export import export
from regraft.model.decoding import complete
from regraft.model.tokenizer import load_tokenizer
from tests_serving import servers
from tests_serving.scores import Reply, errors

ORCHARD = " ".join(f"Row {row} of the orchard has {20 + row * 7 % 13} apple trees." for row in range(1, 31))
QUESTIONS = [
    "What is the capital of France?",
    "Explain how a fruit tree is grafted.",
    "Write a short poem about rain.",
    f"{ORCHARD}\nDescribe this orchard.",  # longer than a window
]


def chat(question):
    return [{"role": "user", "content": question}]


def prompt_of(tokenizer, question):
    return tokenizer.apply_chat_template(chat(question), add_generation_prompt=True)["input_ids"]


def mean_error(server, source):
    """Chat with the server, and score its replies by our model of `source`."""
    tokenizer, replies = load_tokenizer(source), []
    with server as client:
        for question in QUESTIONS:
            answer = client.chat.completions.create(
                model=servers.MODEL,
                messages=chat(question),
                max_tokens=48,
                temperature=0,
                logprobs=True,
                top_logprobs=1,
                extra_body={"return_token_ids": True},
            )
            choice, prompt = answer.choices[0], prompt_of(tokenizer, question)
            steps = choice.logprobs.content
            tokens = getattr(choice, "token_ids", None) or [step.id for step in steps]  # vLLM, or llama.cpp
            assert answer.usage.prompt_tokens == len(prompt)
            assert choice.message.content.strip() == tokenizer.decode(tokens, skip_special_tokens=True).strip() != ""
            replies.append(Reply(prompt, tokens, np.array([step.logprob for step in steps])))
    found = errors(load_model(source, dtype=torch.float32), replies)
    print(f"{source.name}: mean error {found.mean():.4f}, largest {found.max():.3f}, over {len(found)} tokens")
    print(repr(tokenizer.decode(replies[0].tokens)))
    return found.mean()


def assert_about_as_good(hybrid_error, teacher_error):
    assert teacher_error < 0.1
    assert hybrid_error < 2 * teacher_error


@pytest.fixture(scope="module")
def stock(gdn_hybrid, tmp_path_factory):
    return export(gdn_hybrid, tmp_path_factory.mktemp("stock") / "out", "transformers").path


@pytest.fixture(scope="module")
def teacher_in_vllm(teacher):
    return mean_error(servers.vllm(teacher), teacher)


def test_vllm_serves_the_export(stock, gdn_hybrid, teacher_in_vllm):
    assert_about_as_good(mean_error(servers.vllm(stock), gdn_hybrid), teacher_in_vllm)


def test_vllm_serves_the_export_of_windows(stock_hybrid, teacher_in_vllm, tmp_path):
    folder = export(stock_hybrid, tmp_path / "out", "transformers").path
    assert_about_as_good(mean_error(servers.vllm(folder), stock_hybrid), teacher_in_vllm)


@pytest.mark.parametrize("name", ["gdn_hybrid", "default_hybrid"])
def test_vllm_serves_our_own_checkpoint(request, name, teacher_in_vllm):
    hybrid = request.getfixturevalue(name)
    assert_about_as_good(mean_error(servers.vllm(hybrid), hybrid), teacher_in_vllm)


@pytest.mark.parametrize("dtype", ["bfloat16", "q8_0"])
@pytest.mark.parametrize("name", ["gdn_hybrid", "stock_hybrid"])
def test_llama_server_serves_the_gguf(request, name, teacher, tmp_path, dtype):
    def error(source):
        file = export(source, tmp_path / "model.gguf", "gguf", dtype=dtype, overwrite=True).path
        return mean_error(servers.llama_server(file), source)

    assert_about_as_good(error(request.getfixturevalue(name)), error(teacher))


def test_transformers_serves_the_export(stock, gdn_hybrid):
    """It returns no log-probabilities, but in float32 its greedy replies are ours, word for word."""
    tokenizer, model = load_tokenizer(gdn_hybrid), load_model(gdn_hybrid, dtype=torch.float32)
    expected = complete(model, [prompt_of(tokenizer, question) for question in QUESTIONS], 24)
    with servers.transformers_serve(stock) as client:
        for question, tokens in zip(QUESTIONS, expected, strict=True):
            answer = client.chat.completions.create(model=stock, messages=chat(question), max_tokens=24, temperature=0)
            assert (
                answer.choices[0].message.content.strip() == tokenizer.decode(tokens, skip_special_tokens=True).strip()
            )
