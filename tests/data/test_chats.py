import json

import pytest

from regraft.data.batches import IGNORED
from regraft.data.chat import ChatFormat
from regraft.data.stream import TokenStream
from regraft.errors import UserError
from tests.data.samples import chat, documents_in, read_all, supervised, write_jsonl
from tests.tiny import CHAT_TEMPLATE, tiny_tokenizer

# Like those of reasoning models: it drops every reply's trace, and gives the last reply an empty one.
STRIPPING = CHAT_TEMPLATE.replace(
    "{{ message.content }}",
    "{% if loop.last and message.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}"
    "{{ message.content.split('</think>')[-1] | trim }}",
)
WITH_TOOLS = "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}" + CHAT_TEMPLATE.replace(
    "{{ message.content }}",
    "{{ message.content }}{% for call in message.tool_calls %}CALL {{ call.function | tojson }}{% endfor %}",
)
SHAREGPT = {
    "conversations": [
        {"from": "human", "value": "Time?"},
        {"from": "function_call", "value": '{"name": "clock", "arguments": {"zone": "UTC"}}'},
        {"from": "observation", "value": "12:00"},
        {"from": "gpt", "value": "Noon."},
    ],
    "tools": '[{"name": "clock"}]',
}
CALL = '{"name": "clock", "arguments": {"zone": "UTC"}}'


def with_template(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def one_row(tmp_path, tokenizer, row, loss_on="replies", length=400):
    path = write_jsonl(tmp_path / "row.jsonl", [row])
    return TokenStream([path], tokenizer, length=length, loss_on=loss_on, repeat=False).take(9)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Hi", "42")},
        chat("Hi", "42"),
        {"messages": json.dumps(chat("Hi", "42"))},
        {"messages": [{"role": "User", "content": [{"type": "text", "text": "Hi"}]}, {"role": "model", "content": 42}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "42"}], "tools": "[]"},
        {"prompt": "Hi", "completion": "42"},
        {"prompt": chat("Hi"), "completion": [{"role": "assistant", "content": "42"}]},
        {"question": "Hi", "answer": 42},
        {"instruction": "Hi", "input": "", "output": "42", "text": "the same, already formatted"},
        {"problem": "Hi", "solution": "42", "answer": "only the result"},
    ],
)
def test_every_form_of_a_chat_gives_the_same_messages(tmp_path, row):
    assert read_all(write_jsonl(tmp_path / "rows.jsonl", [row, row])) == [chat("Hi", "42")] * 2


def test_inputs_are_the_templates_own_and_masking_never_touches_them(tmp_path, tokenizer):
    """Masking the labels has overwritten the inputs elsewhere: ServiceNow/Fast-LLM#253."""
    messages = chat("One?", " Yes. ", "Two?", "No.")
    expected = tokenizer.apply_chat_template(messages, return_dict=False)
    stream = TokenStream([write_jsonl(tmp_path / "c.jsonl", [messages])], tokenizer, length=80, loss_on="replies")
    for batch in (stream.take(1), stream.take(1)):
        assert batch.input_ids[batch.real].tolist() == expected
        assert IGNORED not in batch.input_ids
        assert IGNORED in batch.targets[batch.real]


def test_each_replys_end_is_supervised_though_it_is_also_the_pad_token(tmp_path, tokenizer):
    """Otherwise a student never learns to stop: huggingface/trl#6357."""
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    batch = one_row(tmp_path, tokenizer, chat("One?", "Yes.", "Two?", "No."))
    assert supervised(batch, tokenizer) == "Yes.<|end|>No.<|end|>"
    assert batch.real[batch.input_ids == tokenizer.eos_token_id].tolist() == [True] * 4


def test_a_reply_that_repeats_the_question_is_still_found(tmp_path, tokenizer):
    batch = one_row(tmp_path, tokenizer, chat("echo \ufdd00\ufdd1", "echo"))
    assert supervised(batch, tokenizer) == "echo<|end|>"


def test_traces_survive_a_template_that_strips_them(tmp_path):
    tokenizer = with_template(STRIPPING)
    messages = chat("One?", "<think>first</think> Yes.", "Two?", "No.")
    assert "first" not in tokenizer.apply_chat_template(messages, tokenize=False)
    messages[-1]["reasoning_content"] = "second"
    expected = "<think>first</think> Yes.<|end|><think>\nsecond\n</think>\n\nNo.<|end|>"
    assert supervised(one_row(tmp_path, tokenizer, messages), tokenizer) == expected


def test_without_traces_a_chat_is_exactly_what_the_template_writes():
    tokenizer, messages = with_template(STRIPPING), chat("One?", "  Yes.\n", "Two?", "No. ")
    assert ChatFormat(tokenizer).render(messages)[-1].text == tokenizer.apply_chat_template(messages, tokenize=False)


def test_tool_calls_go_through_a_template_that_knows_them(tmp_path):
    tokenizer = with_template(WITH_TOOLS)
    batch = one_row(tmp_path, tokenizer, SHAREGPT)
    assert supervised(batch, tokenizer) == f"CALL {CALL}<|end|>Noon.<|end|>"
    [text] = documents_in(batch, tokenizer)
    assert (
        text.startswith('TOOLS [{"type": "function", "function": {"name": "clock"}}]')
        and "<|start|>tool\n12:00" in text
    )


def test_tool_calls_are_spelled_out_for_a_template_that_would_drop_them(tmp_path, tokenizer):
    batch = one_row(tmp_path, tokenizer, SHAREGPT)
    assert supervised(batch, tokenizer) == f"<tool_call>\n{CALL}\n</tool_call><|end|>Noon.<|end|>"
    [text] = documents_in(batch, tokenizer)
    assert '<tools>\n[{"name": "clock"}]' in text and "<tool_response>\n12:00" in text


def test_a_reply_ends_at_its_first_tag_whatever_the_template_adds_after_the_chat(tmp_path):
    tokenizer = with_template(CHAT_TEMPLATE.replace("<|end|>\n", "<|end|>") + "<|stop|>")
    assert supervised(one_row(tmp_path, tokenizer, chat("1", "Yes.", "2", "No.")), tokenizer) == "Yes.<|end|>No.<|end|>"


@pytest.mark.parametrize("template", [None, "{{ raise_exception('images only') }}"])
def test_a_base_model_gets_plain_turns(tmp_path, template):
    tokenizer = with_template(template)
    batch = one_row(tmp_path, tokenizer, chat("One?", "Yes."))
    assert documents_in(batch, tokenizer) == ["User: One?\n\nAssistant: Yes.<|end|>\n\n"]
    assert supervised(batch, tokenizer) == " Yes.<|end|>"
    rambling = tokenizer(" Yes.\n\nUser: And").input_ids
    assert ChatFormat(tokenizer).reply_text([5], rambling, stop={2}) == ("Yes.", True)


@pytest.mark.parametrize(("row", "expected"), [({"messages": chat("Go", "Once")}, "Once"), ({"text": "Once"}, "nce")])
def test_what_breaks_off_teaches_no_ending(tmp_path, tokenizer, row, expected):
    assert supervised(one_row(tmp_path, tokenizer, row | {"finish_reason": "length"}, "all"), tokenizer).endswith(
        expected
    )
    assert "<|end|>" in supervised(one_row(tmp_path, tokenizer, row, "all"), tokenizer)[-9:]


def test_a_loss_on_every_token_loses_no_part_of_a_long_chat(tmp_path, tokenizer):
    messages = chat("q" * 100, "".join(f"{n} " for n in range(30)).strip())
    batch = one_row(tmp_path, tokenizer, messages, "all", length=32)
    assert (batch.targets != IGNORED).sum() == len(tokenizer.apply_chat_template(messages, return_dict=False)) - 1


def test_chats_that_the_template_rejects_are_reported_by_line(tmp_path, capsys):
    tokenizer = with_template(
        "{{ raise_exception('no system') if messages[0].role == 'system' else '' }}" + CHAT_TEMPLATE
    )
    rejected = {"system": "Be brief.", "messages": chat("One?", "Yes.")}
    path = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat("Two?", "No.")}, rejected])
    batch = TokenStream([path], tokenizer, length=99, split="all", loss_on="replies", repeat=False).take(2)
    assert supervised(batch, tokenizer) == "No.<|end|>"
    assert "chats.jsonl, line 2: the chat template rejects it (no system)" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"nothing to supervise in .*only.jsonl"):
        TokenStream([write_jsonl(tmp_path / "only.jsonl", [rejected])], tokenizer, length=99)
