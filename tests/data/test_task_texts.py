import json
import random
import re
from itertools import islice, pairwise

import pytest

from experiments.table import table_text
from regraft.data import task_entries
from regraft.data.chat import ChatFormat
from regraft.data.facts import Question
from regraft.data.task_entries import Entry
from regraft.data.task_texts import TaskWriter, task_texts
from tests.data.samples import write_jsonl
from tests.data.test_chats import with_template
from tests.data.test_templates import CALL, REAL, TOOLS

KINDS = ["passages", "tools", "examples", "documents"]


def first(tokenizer, length, number=4, split="train", seed="0", data=()):
    return list(islice(task_texts(tokenizer, length, split, seed, data), number))


def parts(tokenizer, text):
    """The context, and each turn's prompt, reply and expected answer."""
    cut = lambda start, stop: tokenizer.decode(text.tokens[start:stop])  # noqa: E731
    turns = [(cut(start, reply.start), cut(reply.start, reply.stop), expected) for start, reply, expected in text.turns]
    return cut(0, text.questions_start), turns


@pytest.mark.parametrize("length", [128, 200, 512, 1500, 9000])
def test_texts_nearly_fill_the_length_and_end_in_turns_whose_replies_are_scored(tokenizer, length):
    for text in first(tokenizer, length, 12):
        assert 0.97 * length <= len(text.tokens) <= length
        assert [turn.start for turn in text.turns] == [text.questions_start, *(t.reply.stop for t in text.turns[:-1])]
        assert text.turns[-1].reply.stop == len(text.tokens)
        replies = "".join(reply for _, reply, _ in parts(tokenizer, text)[1])
        assert tokenizer.decode([text.tokens[column + 1] for column in text.answers]) == replies


def test_the_kinds_take_turns_and_depend_on_the_seed_alone(tokenizer):
    texts = first(tokenizer, 3000, 8)
    assert [text.kind for text in texts] == 2 * KINDS and texts == first(tokenizer, 3000, 8)
    assert len({tuple(text.tokens) for text in texts + first(tokenizer, 3000, 8, seed="1")}) == 16


@pytest.mark.parametrize("name", [*REAL, None])
def test_each_template_writes_the_context_once_and_replies_that_it_supports(shared, name):
    tokenizer = with_template(name and (shared / "templates" / f"{name}.jinja").read_text())
    texts = first(tokenizer, 5000)
    assert [text.kind for text in texts] == KINDS
    for text in texts:
        context, turns = parts(tokenizer, text)
        assert 4850 <= len(text.tokens) <= 5000 and context.endswith("Ready." + REAL.get(name, "<|end|>"))
        for prompt, reply, expected in turns:
            assert reply.endswith(REAL.get(name, "<|end|>")) and all(each in reply for each in expected)
            assert "think>" not in reply and prompt.count("<think>") == prompt.count("</think>")
            assert "Ready." not in prompt
            # A planted fact's answer may be put together from two places.
            assert all(part in " ".join(context.split()) for part in re.split(" and |, who lives in ", expected[0]))
    assert all(0.97 * 128 <= len(text.tokens) <= 128 for text in first(tokenizer, 128))


def test_a_question_alone_after_the_context_is_the_templates_own_prompt(tokenizer):
    (text,) = first(tokenizer, 3000, 1)
    for turn in text.turns:
        alone = text.tokens[: text.questions_start] + text.tokens[turn.start : turn.reply.start]
        found = re.findall(r"<\|start\|>(\w+)\n(.*?)<\|end\|>", tokenizer.decode(alone), re.DOTALL)
        assert ChatFormat(tokenizer).prompt([{"role": role, "content": said} for role, said in found]) == alone


@pytest.mark.parametrize("seed", range(4))
def test_each_texts_questions_are_spread_over_its_context_and_leave_no_mark_in_it(tokenizer, seed):
    entries = [Entry(f"Line {number:04}. ", [Question("line", "Which?", (f"{number}",))]) for number in range(999)]
    context, turns = parts(
        tokenizer, TaskWriter(tokenizer, 6000, "train", random.Random(seed), 600).write("lines", entries)
    )
    number = context.count("Line")
    assert "".join(entry.text for entry in entries[:number]).strip() in context
    asked = [0, *sorted(int(expected[0]) for *_, expected in turns), number]
    assert max(later - earlier for earlier, later in pairwise(asked)) < 2 * number / len(turns) < number / 8


def test_calls_fit_their_schemas_and_messages_to_label_are_new(tokenizer):
    _, tools, examples = first(tokenizer, 20000, 3, "held_out")
    context, turns = parts(tokenizer, tools)
    listed = json.loads(context.partition("<tools>")[2].partition("</tools>")[0])
    schemas = {tool["name"]: tool["parameters"] for tool in listed}
    assert len(schemas) == len(listed) > 20
    for prompt, reply, _ in turns:
        call = json.loads(reply.splitlines()[1])
        assert list(call["arguments"]) == schemas[call["name"]]["required"]
        assert all(str(value) in prompt for value in call["arguments"].values())
    context, turns = parts(tokenizer, examples)
    for prompt, _, (label,) in turns:
        message = re.sub(r'(?s).*user\n(\w+: |[^:?]*(: "|one[?] ))|("|\n.*)?<[|]end.*', "", prompt)
        assert label in context and message not in context and len(message) > 15


def test_tools_never_run_out_or_recur():
    names = [entry.call["name"] for entry in islice(task_entries.tools("held_out", random.Random(0)), 1500)]
    assert len(set(names)) == 1500


def test_the_splits_share_no_passage_tool_or_label(tokenizer):
    for train, held_out in zip(first(tokenizer, 9000), first(tokenizer, 9000, split="held_out"), strict=True):
        (seen, _), (context, turns) = parts(tokenizer, train), parts(tokenizer, held_out)
        assert not [line for line in context.splitlines() if len(line) > 200 and line in seen]
        if train.kind in ("tools", "examples"):
            assert not any(expected[0] in seen for *_, expected in turns)


def test_the_users_chats_and_documents_come_first_with_their_own_replies(tokenizer, tmp_path):
    rows = [{"prompt": f"Who feeds okapi {number}?", "completion": f"Keeper {7 * number}."} for number in range(900)]
    diary = (f"On that day the quagga walked as far as gate {number} and back again.\n\n" for number in range(10, 4000))
    (tmp_path / "own.txt").write_text("".join(diary))
    data, met = [write_jsonl(tmp_path / "chats.jsonl", rows), tmp_path / "own.txt"], []
    for split in ("train", "held_out"):
        texts = first(tokenizer, 3000, 6, split, data=data)
        assert [text.kind for text in texts] == ["own chats", "own documents", *KINDS]
        assert all(2900 <= len(text.tokens) <= 3000 for text in texts)
        context, turns = parts(tokenizer, texts[0])
        own = [(re.search(r"okapi (\d+)", prompt), reply) for prompt, reply, _ in turns if "\nWho feeds" in prompt]
        assert own and "Keeper" not in context
        assert all(f"{asked[0]}?" in context and reply == f"Keeper {7 * int(asked[1])}.<|end|>" for asked, reply in own)
        assert any("walked" in prompt for prompt, *_ in parts(tokenizer, texts[1])[1])
        met.append(set(re.findall(r"okapi \d+", context)))
    assert not met[0] & met[1]


def test_the_users_own_calls_are_written_in_the_templates_form(shared, tmp_path):
    tokenizer = with_template((shared / "templates" / "llama3_1.jinja").read_text())
    reply = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    rows = [{"tools": TOOLS, "messages": [{"role": "user", "content": f"Time {n}?"}, reply]} for n in range(50)]
    (text,) = first(tokenizer, 3000, 1, data=[write_jsonl(tmp_path / "calls.jsonl", rows)])
    context, turns = parts(tokenizer, text)
    assert "Tells the time" in context
    assert {reply for _, reply, _ in turns} == {'{"name": "clock", "parameters": {"zone": "UTC"}}<|eot_id|>'}


def test_the_table_is_dense_and_only_its_rows_are_asked_for(tokenizer):
    context, turns = parts(tokenizer, table_text(tokenizer, 6000, "held_out", "0", 60, 600))
    table = re.search(r"(?m)(^[a-z]+: \d{4}\n){60}", context)
    assert len(turns) > 8 and 0.1 < table.start() / len(context) < 0.6
    for prompt, _, (value,) in turns:
        assert f"{re.search(r'of (.+)[?]', prompt)[1]}: {value}\n" in table[0]
    with pytest.raises(ValueError, match="does not fit"):
        table_text(tokenizer, 1000, "held_out", "0", 60, 600)
