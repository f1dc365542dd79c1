import random
import re
from itertools import islice

import pytest
from transformers import AutoTokenizer

from regraft.data.calibration import calibration_texts
from regraft.evaluation.recall import make_probe


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return AutoTokenizer.from_pretrained(tiny_llama)


def answers(text):
    """Each run of answer tokens."""
    runs = []
    for column in text.answers:
        runs += [[]] * (column - 1 not in text.answers)
        runs[-1].append(text.tokens[column + 1])
    return runs


@pytest.mark.parametrize("length", [128, 512, 6000])
def test_texts_have_the_length_asked_and_answers_only_after_the_text(tokenizer, length):
    for text in islice(calibration_texts(tokenizer, length, "train", "0"), 6):
        assert len(text.tokens) == length and length // 2 <= text.questions_start
        assert all(text.questions_start <= column < length - 1 for column in text.answers)
        assert text.answers or length == 128


def test_answers_can_be_found_in_the_text_and_half_are_asked_in_a_chat(tokenizer):
    texts = list(islice(calibration_texts(tokenizer, 6000, "train", "0"), 6))
    for text in texts:
        context, found = tokenizer.decode(text.tokens[: text.questions_start]), answers(text)
        # Those of several notes are put together from more than one place, and a note may have cut a quotation.
        assert len(found) == 16 and sum(tokenizer.decode(each).strip() in context for each in found) >= 12
    assert sum("assistant" in tokenizer.decode(text.tokens[text.questions_start :]) for text in texts) == 3


def test_a_probe_plants_each_key_at_its_depth_and_asks_for_it_at_the_end(tokenizer):
    filler = tokenizer("~" * 1000).input_ids
    _, quiz, depths = make_probe(tokenizer, "several_keys", filler, [0.0, 0.5, 1.0], random.Random(0))
    text = tokenizer.decode(quiz.tokens)
    assert len(quiz.tokens) == 1000 and sorted(depths) == [0.0, 0.5, 1.0]
    for depth, answer in zip(depths, quiz.answers, strict=True):
        key = text[answer.start : answer.stop]
        assert re.fullmatch(r" \d{5}", key) and text.count(key) == 2 and answer.start > text.rindex("~")
        assert text[: text.index(key)].count("~") / text.count("~") == pytest.approx(depth, abs=0.01)
    assert make_probe(tokenizer, "pass_key", filler[:32], [0.5], random.Random(0)) is None


def test_the_users_data_takes_the_first_turn(tokenizer, tmp_path):
    (tmp_path / "own.txt").write_text("".join(f"Line {number} of a quagga's diary.\n\n" for number in range(4000)))
    texts = islice(calibration_texts(tokenizer, 1000, "train", "0", [tmp_path / "own.txt"]), 5)
    assert ["quagga" in tokenizer.decode(text.tokens) for text in texts] == [True, False, False, False, True]
