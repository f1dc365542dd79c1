import json
import random
import re

import pytest
import torch
from transformers import GenerationConfig

import regraft
from regraft.data import generation
from regraft.data.prompts import unanswered_prompts
from regraft.data.seeds.templates import chat_prompt, fill, prose_opening, sections
from regraft.data.sources import DataSource
from regraft.data.stream import TokenStream
from regraft.errors import UserError
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader
from regraft.surgery.blueprint import open_model
from tests.data.samples import sums, write_jsonl
from tests.tiny import save_tiny_llama, tiny_tokenizer


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = save_tiny_llama(tmp_path_factory.mktemp("teacher"))
    GenerationConfig(eos_token_id=[2, *range(100, 108)]).save_pretrained(folder)  # so that some replies end
    return folder


def generate_data(teacher, tokenizer, path, tokens, data=()):
    loader, journal = Loader(open_model(teacher), torch.float32), Journal(path.with_suffix(".work"))
    return generation.generate_data(loader, tokenizer, journal, path, tokens=tokens, data=data)


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_every_seed_can_be_filled():
    lines = [line for name in ("chats", "prose") for group in sections(name).values() for line in group]
    assert len(set(lines)) == len(lines) > 250
    assert not [text for line in lines if re.search("[{}]", text := fill(line, random.Random(0)))]


def test_a_slot_is_filled_alike_and_its_twin_differently():
    for seed in range(50):
        first, twin, again = fill("{pet}|{pet2}|{pet}", random.Random(seed)).split("|")
        assert first == again != twin


def test_seeds_hardly_repeat_over_a_large_budget():
    assert len({chat_prompt(index, 0) for index in range(100)}) == 100
    assert len({chat_prompt(index, 0) for index in range(2000)}) > 1200
    assert len({prose_opening(index, 0) for index in range(50)}) == 50


def test_the_teacher_writes_chats_follow_ups_and_prose_to_the_budget(teacher, tokenizer, tmp_path):
    path = tmp_path / "new" / "own.jsonl"
    assert generate_data(teacher, tokenizer, path, tokens=1500) == 1500
    rows = rows_of(path)
    assert sum(row["tokens"] for row in rows) == 1500
    assert {len(row.get("messages", ())) for row in rows} == {0, 2, 4}
    assert {row["finish_reason"] for row in rows} == {"stop", "length"}
    assert len(TokenStream([path], tokenizer, length=256, split="held_out").take(1)) == 1


def questions(count, word="Sum"):
    return [{"question": f"{word} {number} and {number}?"} for number in range(count)]


def test_the_teacher_answers_each_of_the_users_prompts_once_and_keeps_to_the_budget(
    teacher, tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setattr(generation, "rows_at_once", lambda model, context: 2)
    prompts = [row | {"system": "Be brief."} for row in questions(5)] + [{"question": "Sum " + "a " * 2000}]
    data = write_jsonl(tmp_path / "prompts.jsonl", prompts)
    assert generate_data(teacher, tokenizer, tmp_path / "own.jsonl", 3500, [data]) == 3500
    rows = rows_of(tmp_path / "own.jsonl")
    chats = [row["messages"] for row in rows if "messages" in row and row["messages"][0]["content"] == "Be brief."]
    wanted = {each.messages[1]["content"] for each in unanswered_prompts([data], 9, 0) if len(each.messages) == 2}
    assert sorted(chat[1]["content"] for chat in chats) == sorted(wanted) and len(wanted) >= 4
    assert {chat[2]["role"] for chat in chats} == {"assistant"} and any("text" in row for row in rows)
    assert not DataSource(path=str(tmp_path / "own.jsonl")).open().tally.skipped


def test_long_prompts_are_answered_within_the_models_limit_as_preview_says(tokenizer, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(generation, "rows_at_once", lambda model, context: 8 if context < 1000 else 1)
    model = save_tiny_llama(tmp_path / "long", max_position_embeddings=1536)
    GenerationConfig(eos_token_id=[2, *range(100, 150)]).save_pretrained(model)
    sizes = [10, 20, 1100, 1200, 1400, 1600, 1700]
    data = write_jsonl(tmp_path / "prompts.jsonl", [{"system": "Sum.", "prompt": "a" * size} for size in sizes])
    wanted = {len(each.messages[1]["content"]) for each in unanswered_prompts([data], 9, 0)} - {1600, 1700}
    generate_data(model, tokenizer, tmp_path / "own.jsonl", 4000, [data])
    chats = [row["messages"] for row in rows_of(tmp_path / "own.jsonl") if "tools" in row]
    assert {len(chat[1]["content"]) for chat in chats} == wanted and len(wanted) >= 4
    too_long = "since it leaves no room for a reply within the model's limit of 1,536 tokens"
    assert too_long in capsys.readouterr().err
    shown = str(regraft.preview(model, [data]))
    assert f"as far as its budget goes: {len(wanted)}\n" in shown and too_long in shown and "it is held out" in shown


def test_preview_says_that_a_few_prompts_among_chats_are_not_answered(teacher, tmp_path):
    shown = str(regraft.preview(teacher, [write_jsonl(tmp_path / "mixed.jsonl", sums(9) + questions(2))]))
    assert "does not answer: 2 (2 since most of the source is not prompts)" in shown


def test_prompts_come_from_each_source_in_turn_and_never_from_its_held_out_split(tokenizer, tmp_path):
    data = [write_jsonl(tmp_path / f"{word}.jsonl", questions(200, word)) for word in ("Sum", "Add")]
    asked = [each.messages[0]["content"] for each in unanswered_prompts(data, 1000, 0)]
    assert [question[:3] for question in asked[:4]] == ["Sum", "Add"] * 2
    held_out = TokenStream(data, tokenizer, length=256, split="held_out", repeat=False).take(100)
    kept_back = set(re.findall(r"(?:Sum|Add) \d+ and \d+\?", "".join(map(tokenizer.decode, held_out.input_ids))))
    assert kept_back and not kept_back & set(asked) and len(kept_back) + len(asked) == 400


def test_answered_rows_are_prompts_only_once_their_answers_are_mapped_away(tmp_path):
    rows = [row | {"answer": "Twice that."} for row in questions(30)] + questions(3, "Add")
    path = write_jsonl(tmp_path / "solved.jsonl", rows)
    assert unanswered_prompts([path], 10, 0) == []
    assert len(unanswered_prompts([f"{path}#prompt=question"], 10, 0)) == 10


def test_generations_are_reused_and_other_files_are_left_alone(teacher, tokenizer, tmp_path):
    generate_data(teacher, tokenizer, tmp_path / "own.jsonl", tokens=20)
    assert generate_data(teacher, None, tmp_path / "own.jsonl", tokens=99) == 20
    with pytest.raises(UserError, match="does not hold a teacher's generations"):
        generate_data(teacher, tokenizer, write_jsonl(tmp_path / "mine.jsonl", sums(2)), tokens=20)
    assert rows_of(tmp_path / "mine.jsonl") == sums(2)


def test_a_stopped_run_leaves_no_file_and_resumes_to_the_same_one(teacher, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "rows_at_once", lambda model, context: 2)
    generate_data(teacher, tokenizer, tmp_path / "unbroken.jsonl", tokens=300)
    stream, first_round = generation.stream, tmp_path / "resumed.work/round-0.json"

    def stop_after_a_round(*arguments, **options):
        if first_round.exists():
            raise KeyboardInterrupt
        return stream(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generation, "stream", stop_after_a_round)
        generate_data(teacher, tokenizer, tmp_path / "resumed.jsonl", tokens=300)
    assert not (tmp_path / "resumed.jsonl").exists()
    written = first_round.stat().st_mtime_ns
    generate_data(teacher, tokenizer, tmp_path / "resumed.jsonl", tokens=300)
    assert first_round.stat().st_mtime_ns == written
    assert rows_of(tmp_path / "resumed.jsonl") == rows_of(tmp_path / "unbroken.jsonl")


def test_a_base_model_with_a_short_context_stays_within_it(tmp_path):
    model = save_tiny_llama(tmp_path / "short", max_position_embeddings=32)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    assert generate_data(model, tokenizer, tmp_path / "own.jsonl", tokens=200) == 200
    assert all(row["tokens"] <= 16 and len(row["text"]) <= 32 for row in rows_of(tmp_path / "own.jsonl"))
