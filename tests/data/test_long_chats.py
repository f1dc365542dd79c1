"""A reply is never scored without its prompt, and whatever that leaves out is counted."""

import pytest

import regraft
from regraft.data.sources import accounting_for
from regraft.data.stream import TokenStream
from regraft.errors import UserError
from tests.data.samples import chat, documents_in, supervised, write_jsonl

SHORT = {"messages": chat("Hi?", "Hello.")}
CALL = {"role": "assistant", "tool_calls": [{"name": "look"}], "train": False}


def with_long_prompt(place, text):
    question, answer = chat("Which?", "That one.")
    return {
        "system": {"system": text, "messages": chat("Which?", "That one.", "Sure?", "Yes.")},
        "question": {"context": text, "question": "Which?", "answer": "That one."},
        "first turn": {"messages": chat(text, "Noted.", "Which?", "That one.")},
        "tools": {"messages": [question, answer], "tools": [{"name": "look", "description": text}]},
        "tool result": {"messages": [question, CALL, {"role": "tool", "content": text}, answer]},
        "segments": {"segments": [{"text": text, "label": False}, {"text": "That one.", "label": True}]},
    }[place]


def replies(path, tokenizer, length=200):
    return TokenStream([path], tokenizer, length=length, split="all", loss_on="replies", repeat=False).take(999)


@pytest.mark.parametrize("words", [60, 3000])
@pytest.mark.parametrize("place", ["system", "question", "first turn", "tools", "tool result", "segments"])
def test_a_prompt_that_fills_the_row_is_skipped_and_counted(tmp_path, tokenizer, capsys, place, words):
    path = write_jsonl(tmp_path / "chats.jsonl", [SHORT, with_long_prompt(place, "fact " * words)])
    with accounting_for([path]):
        assert supervised(replies(path, tokenizer), tokenizer) == "Hello.<|end|>"
    assert "in all: 1 (1 since its prompt leaves no room for a reply in a row of 200" in capsys.readouterr().err


@pytest.mark.parametrize("exchanges", [8, 120])
def test_each_row_of_a_long_chat_has_the_system_prompt_and_whole_exchanges(tmp_path, tokenizer, capsys, exchanges):
    turns = [turn for number in range(exchanges) for turn in (f"Q{number}?", f"A{number}.")]
    path = write_jsonl(tmp_path / "chats.jsonl", [{"system": "fact " * 15, "messages": chat(*turns)}])
    with accounting_for([path]):
        batch = replies(path, tokenizer)
    assert sorted(supervised(batch, tokenizer).split("<|end|>")[:-1]) == sorted(turns[1::2])
    rows = documents_in(batch, tokenizer)
    assert 1 < len(rows) < exchanges and all("fact " * 14 in row for row in rows)
    assert all((f"Q{number}?" in row) == (f"A{number}." in row) for row in rows for number in range(exchanges))
    assert "in all: 1 (1 since it is cut between turns" in capsys.readouterr().err


def test_a_reply_is_cut_off_with_its_row_and_gets_no_end_token(tmp_path, tokenizer, capsys):
    path = write_jsonl(tmp_path / "chats.jsonl", [chat("Count.", "a" * 500)])
    batch = replies(path, tokenizer)
    assert len(batch) == 1 and set(supervised(batch, tokenizer)) == {"a"}
    assert "line 1: its replies are cut off at the end of a row of 200 tokens" in capsys.readouterr().err


def test_a_chat_ends_before_a_document_that_does_not_fit(tmp_path, tokenizer, capsys):
    path = write_jsonl(tmp_path / "chats.jsonl", [chat("Hi?", "Hello.", "fact " * 999, "Noted.", "Which?", "That.")])
    assert supervised(replies(path, tokenizer), tokenizer) == "Hello.<|end|>"
    assert "it ends before a prompt that does not fit" in capsys.readouterr().err


def test_data_whose_prompts_are_all_too_long_is_refused_with_the_reason(tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "chats.jsonl", [with_long_prompt("system", "fact " * 60)])
    with pytest.raises(UserError, match=r"leaves no room for a reply in a row of 200 tokens.*`length`"):
        replies(path, tokenizer)


def test_preview_counts_for_the_row_length_that_it_is_given(tiny_llama, tmp_path):
    path = write_jsonl(tmp_path / "chats.jsonl", [SHORT, with_long_prompt("system", "fact " * 20)])
    short, long = (regraft.preview(tiny_llama, [path], length=length, replies_only=True) for length in (64, 256))
    assert "rows skipped: 1 (1 since its prompt leaves no room" in str(short) and "That one" not in str(short)
    assert "rows skipped: 0" in str(long) and "⟦That one.<|end|>⟧" in str(long)
