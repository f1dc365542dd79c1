"""A model that reasons first gets room to finish, and is marked on its answer."""

import pytest

import regraft
from regraft.data import generation
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader
from regraft.surgery.blueprint import open_model
from tests.data.test_chats import with_template
from tests.tiny import CHAT_TEMPLATE, save_tiny_llama

THINKING = CHAT_TEMPLATE + "{{ '<think></think>' if add_generation_prompt and enable_thinking is false }}"


@pytest.fixture
def thinker(tmp_path):
    folder = save_tiny_llama(tmp_path / "thinker", max_position_embeddings=16384)
    (folder / "chat_template.jinja").write_text(THINKING)
    return folder


def test_generated_replies_have_room_for_their_traces(thinker, tmp_path, monkeypatch):
    tokenizer = with_template(THINKING)
    reply = [*tokenizer(f"<think>{'Hm. ' * 200}</think>Yes.").input_ids, tokenizer.eos_token_id]

    def stream(model, prompts, limit, **_):
        return ((row, token) for token in reply[:limit] for row in range(len(prompts)))

    monkeypatch.setattr(generation, "stream", stream)
    rows = generation.generate_rows(Loader(open_model(thinker)), tokenizer, Journal(tmp_path / "work"), 4096, 0)
    assert rows[0]["messages"][1]["content"].endswith("</think>Yes.")


@pytest.mark.parametrize(("options", "share"), [((), 1 / 20), (["enable_thinking=false"], 0)])
def test_the_quiz_waits_for_the_answer_and_is_marked_on_it(thinker, script, options, share):
    script(lambda *_: f"<think>Tokyo? {'Hm. ' * 100}</think>Paris.<|end|>")
    found = regraft.eval(thinker, tasks=["generation"], template_options=options)["generation"]
    assert found["correct"]["value"] == share
