import pytest
import torch

from regraft.evaluation.requests import Prompt, Reply
from regraft.evaluation.respondent import Respondent
from regraft.execution.weights import load_model
from tests.tiny import save_tiny_llama, tiny_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def other_llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("other_llama"), seed=1, num_hidden_layers=2)


@pytest.fixture(scope="session")
def teacher(tiny_llama):
    return load_model(tiny_llama, dtype=torch.float32)


@pytest.fixture(scope="session")
def student(other_llama):
    return load_model(other_llama, dtype=torch.float32)


@pytest.fixture
def script(monkeypatch, tokenizer):
    """`script(say)` has every model write `say(respondent, prompt)`, which ends its turn only with <|end|>."""

    def install(say):
        def respond(self, requests, stop, label):
            passages = iter(run(self, [each for each in requests if not isinstance(each, Prompt)], stop, label))
            return [reply(self, each) if isinstance(each, Prompt) else next(passages) for each in requests]

        def reply(respondent, prompt):
            written = tokenizer(say(respondent, tokenizer.decode(prompt.tokens))).input_ids[: prompt.max_new_tokens]
            return Reply(written, [{token: 0.0} for token in written])

        monkeypatch.setattr(Respondent, "respond", respond)

    run = Respondent.respond
    return install
