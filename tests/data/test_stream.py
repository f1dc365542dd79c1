import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from regraft.data.batches import IGNORED
from regraft.data.feed import spread_order
from regraft.data.stream import TokenStream
from regraft.errors import UserError
from regraft.model.tokenizer import check_tokenizers, check_vocabularies
from tests.data.samples import chat, documents_in, sums, supervised, write_jsonl
from tests.tiny import tiny_tokenizer


def write_counting(path, words, start=0):
    """A text in which each word tells where it is."""
    path.write_text(" ".join(f"w{n:06}" for n in range(start, start + words)))
    return path


def words_in(batch, tokenizer):
    return [int(word) for text in documents_in(batch, tokenizer) for word in re.findall(r"w(\d{6})", text)]


def everything(sources, tokenizer, split, **options):
    return TokenStream(sources, tokenizer, split=split, repeat=False, **{"length": 256} | options).take(10_000)


def test_packed_rows_keep_their_documents_apart(tmp_path, tokenizer):
    batch = TokenStream([write_jsonl(tmp_path / "sums.jsonl", sums(200))], tokenizer, length=400).take(6)
    assert all(
        re.fullmatch(r"<\|start\|>user\nWhat.*It is \d+\.<\|end\|>\n", text, re.S)
        for text in documents_in(batch, tokenizer)
    )
    continues = batch.position_ids[:, 1:] > 0
    assert torch.equal(batch.targets[:, :-1], batch.input_ids[:, 1:].where(continues, IGNORED))
    assert (batch.real[:, 1:] <= batch.real[:, :-1]).all()
    assert batch.real.float().mean() > 0.9


def test_one_pass_gives_each_document_once_and_the_splits_share_none(tmp_path, tokenizer, either_size):
    path = write_jsonl(tmp_path / "sums.jsonl", sums(400))
    train = documents_in(everything([path], tokenizer, "train", seed=1), tokenizer)
    held_out = documents_in(everything([path], tokenizer, "held_out", seed=2, length=99), tokenizer)
    assert len(set(train + held_out)) == len(train + held_out) == 400
    assert 8 <= len(held_out) <= 40


def test_copies_in_another_source_fall_in_the_same_split(tmp_path, tokenizer):
    sources = [write_jsonl(tmp_path / "many.jsonl", sums(60)), write_jsonl(tmp_path / "few.jsonl", sums(2))]
    train, held_out = (set(documents_in(everything(sources, tokenizer, s), tokenizer)) for s in ("train", "held_out"))
    assert train and held_out and not train & held_out


def test_running_text_fills_whole_rows_and_its_splits_share_no_word(tmp_path, tokenizer, either_size):
    path = write_counting(tmp_path / "long.txt", 4000)
    train, held_out = everything([path], tokenizer, "train"), everything([path], tokenizer, "held_out", length=1000)
    assert (train.position_ids == torch.arange(256)).all() and (train.targets != IGNORED).all()
    assert (held_out.position_ids[:, -1] == 999).all()
    seen, unseen = set(words_in(train, tokenizer)), set(words_in(held_out, tokenizer))
    assert not seen & unseen
    assert len(seen | unseen) > 0.97 * 4000


def test_many_texts_are_held_out_whole(tmp_path, tokenizer):
    for index in range(25):
        write_counting(tmp_path / f"{index}.txt", 10, start=10 * index)
    train, held_out = (set(words_in(everything([tmp_path], tokenizer, s), tokenizer)) for s in ("train", "held_out"))
    assert train | held_out == set(range(250))
    assert held_out and not {word // 10 for word in train} & {word // 10 for word in held_out}


@pytest.mark.parametrize("suffix", ["txt", "jsonl"])
def test_a_short_run_samples_the_whole_of_a_file(tmp_path, tokenizer, either_size, suffix):
    path = tmp_path / f"big.{suffix}"
    if suffix == "txt":
        write_counting(path, 40_000)
    else:
        write_jsonl(path, [{"text": f"w{n:06} {'x' * 400}"} for n in range(0, 40_000, 40)])
    words = words_in(TokenStream([path], tokenizer, length=2048 if suffix == "jsonl" else 64).take(40), tokenizer)
    assert {word // 10_000 for word in words} == {0, 1, 2, 3}


@given(st.integers(1, 3000), st.text(max_size=4))
def test_the_order_visits_every_block_and_never_bunches(size, seed):
    first, stride = spread_order(size, seed)
    order = [(first + step * stride) % size for step in range(size)]
    assert sorted(order) == list(range(size))
    assert len({4 * block // size for block in order[:16]}) == min(size, 4)


def test_weights_are_shares_of_tokens_not_of_documents(tmp_path, tokenizer):
    short = write_jsonl(tmp_path / "short.jsonl", [{"text": "a" * (40 + n)} for n in range(20)])
    (tmp_path / "long.txt").write_text("b" * 9000)
    stream = TokenStream([{"path": short, "weight": 3}, tmp_path / "long.txt"], tokenizer, length=100)
    batch = stream.take(100)
    share = (batch.input_ids == tokenizer.convert_tokens_to_ids("b")).sum() / batch.real.sum()
    assert share == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("stop", [0, 3, 25, 140])
def test_a_saved_state_resumes_exactly(tmp_path, tokenizer, either_size, stop):
    long = write_jsonl(tmp_path / "long.jsonl", [{"text": f"{n} " * 400} for n in range(4)])
    sources = [write_jsonl(tmp_path / "sums.jsonl", sums(30)), long, write_counting(tmp_path / "text.txt", 300)]
    unbroken, resumed = (TokenStream(sources, tokenizer, length=128, seed=5) for _ in range(2))
    unbroken.take(stop)
    resumed.load_state_dict(json.loads(json.dumps(unbroken.state_dict())))
    expected, rows = unbroken.take(60), [resumed.take(1) for _ in range(60)]
    assert torch.equal(torch.cat([row.input_ids for row in rows]), expected.input_ids)
    assert torch.equal(torch.cat([row.targets for row in rows]), expected.targets)


def test_the_seed_changes_the_order(tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "sums.jsonl", sums(99))
    first, again, other = (
        TokenStream([path], tokenizer, length=128, seed=seed).take(4).input_ids for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_prompts_stop_before_a_reply_and_resume(tmp_path, tokenizer):
    sources = [write_jsonl(tmp_path / "sums.jsonl", sums(50)), write_counting(tmp_path / "text.txt", 900)]
    stream, resumed = (TokenStream(sources, tokenizer, length=128) for _ in range(2))
    prompts = stream.prompts(10)
    texts = [tokenizer.decode(prompt) for prompt in prompts]
    assert len(set(texts)) == 10 and max(map(len, prompts)) <= 64
    assert sum(text.endswith("?<|end|>\n<|start|>assistant\n") for text in texts) == 5
    resumed.load_state_dict(json.loads(json.dumps(stream.state_dict())))
    assert resumed.prompts(120) == stream.prompts(120)
    with pytest.raises(UserError, match=r"No prompt in .* fits in 8 tokens"):
        TokenStream(sources[:1], tokenizer, length=16).prompts(1)


def test_every_piece_of_a_long_document_begins_as_a_text_does(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 1)])
    text = "".join(f"{n} " for n in range(40))
    batch = everything([write_jsonl(tmp_path / "long.jsonl", [{"text": text}])], tokenizer, "all", length=32)
    assert batch.input_ids[:, 0].tolist() == [1] * 4
    assert supervised(batch, tokenizer) == f"{text}<|end|>"


def test_the_smallest_files_give_both_splits_or_say_why_not(tmp_path, tokenizer):
    (tmp_path / "line.txt").write_text("A single line of text is all that there is.")
    for path in (tmp_path / "line.txt", *(write_jsonl(tmp_path / f"{n}.jsonl", sums(2, n)) for n in range(5))):
        assert all(len(everything([path], tokenizer, split)) for split in ("train", "held_out"))
    single = write_jsonl(tmp_path / "single.jsonl", sums(1) * 3)
    assert len(TokenStream([single], tokenizer, length=64).take(2)) == 2
    with pytest.raises(UserError, match=r"too little in .*single.jsonl to hold any of it out"):
        TokenStream([single], tokenizer, length=64, split="held_out")


def test_data_with_nothing_to_supervise_is_refused(tmp_path, tokenizer):
    asked = write_jsonl(tmp_path / "asked.jsonl", [chat("One?"), {"prompt": "Two?"}, chat("Three?")])
    answered, text = write_jsonl(tmp_path / "sums.jsonl", sums(9)), write_counting(tmp_path / "text.txt", 99)
    for sources in ([asked], [text], [answered, asked]):
        with pytest.raises(UserError, match=f"nothing to supervise.*{sources[-1].name}"):
            TokenStream(sources, tokenizer, length=64, loss_on="replies")
    assert "w0000" in supervised(
        TokenStream([answered, text], tokenizer, length=64, loss_on="replies").take(2), tokenizer
    )


def test_padded_vocabularies_are_aligned_or_refused_by_size(tokenizer):
    """They gave an obscure shape error elsewhere: huggingface/trl#2215."""
    size = len(tokenizer)
    check_vocabularies(tokenizer, size + 8, size)
    check_vocabularies(tokenizer, size, size + 8)
    with pytest.raises(UserError, match="has 136 entries and the student's 128"):
        check_vocabularies(tokenizer, 136, 128)


def test_tokenizers_with_two_ids_swapped_are_refused(tokenizer, tmp_path):
    """Training would pair each token with the wrong target: arcee-ai/DistillKit#12."""
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary = saved["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    swapped = type(tokenizer)(tokenizer_file=str(tmp_path / "tokenizer.json"))
    check_tokenizers(tokenizer, tiny_tokenizer())
    with pytest.raises(UserError, match=r"different tokenizers: 'a' is id 67 in the teacher's and id 68"):
        check_tokenizers(tokenizer, swapped)
