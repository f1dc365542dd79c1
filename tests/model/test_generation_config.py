"""A model's generation config travels with it, and decides how it writes."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import regraft
from regraft.execution.weights import load_model
from regraft.model.decoding import complete, stop_tokens
from regraft.model.sampling import NOT_FINITE, Sampler

PROMPTS = [list(range(40, 70)), [50, 60, 70], [9] * 8]


@pytest.fixture
def with_settings(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAFT_DTYPE", "float32")

    def build(file="generation_config.json", **settings):
        folder = shutil.copytree(tiny_llama, tmp_path / "model")
        if file == "config.json":
            (folder / "generation_config.json").unlink()
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
        return folder

    return build


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": list(range(100, 259))},
        {"bad_words_ids": [[token] for token in range(100, 259)]},
    ],
)
def test_greedy_replies_in_a_batch_are_those_of_transformers(with_settings, settings):
    folder = with_settings(**settings)
    stock, model = AutoModelForCausalLM.from_pretrained(folder), load_model(folder)
    expected = [stock.generate(torch.tensor([ids]), max_new_tokens=24)[0, len(ids) :].tolist() for ids in PROMPTS]
    assert complete(model, PROMPTS, 24) == expected != complete(model, PROMPTS, 24, unfiltered=True)


def test_the_penalty_covers_the_cached_turns_of_a_chat(with_settings):
    folder = with_settings(repetition_penalty=3.0, suppress_tokens=[0, 1, 2, *range(97, 259)])
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    pieces = regraft.generate(folder, chat=["The quick brown fox", "Go on"], max_new_tokens=24)
    first, second = "".join(pieces).splitlines()
    turns = zip(["user", "assistant", "user"], ["The quick brown fox", first, "Go on"], strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    assert second == tokenizer.decode(stock.generate(**inputs, max_new_tokens=24)[0, -24:])


def test_generate_samples_if_the_model_does_unless_told_otherwise(with_settings, tiny_llama):
    def reply(folder, **options):
        return "".join(regraft.generate(folder, "Hi", max_new_tokens=24, **options))

    folder = with_settings(do_sample=True, temperature=2.0)
    assert reply(folder) == reply(tiny_llama, temperature=2.0) != reply(tiny_llama)
    assert reply(folder, temperature=0) == reply(tiny_llama)


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ({"top_k": 2}, [0, 5, 0, 3]),
        ({"top_k": -1}, [0.5, 5, 1.5, 3]),
        ({"top_p": 0.9}, [0, 5, 1.5, 3]),
        ({"top_k": 2, "top_p": 0.6}, [0, 5, 0, 0]),
        ({"min_p": 0.5}, [0, 5, 0, 3]),
    ],
)
def test_filters_leave_the_likeliest_tokens_in_proportion(settings, odds):
    sampler = Sampler.of(GenerationConfig(do_sample=True, **settings), None, torch.device("cpu"))
    logits = torch.tensor([0.5, 5, 1.5, 3]).log().repeat(20_000, 1)
    logits[0] = torch.nan
    tokens = sampler.choose(logits, torch.empty(0), torch.Generator().manual_seed(0))
    assert tokens[0] == NOT_FINITE
    assert (tokens[1:].bincount(minlength=4) / 20_000).tolist() == pytest.approx(
        [n / sum(odds) for n in odds], abs=0.015
    )


def test_settings_that_are_only_in_config_json_survive_conversion_and_saving(with_settings, tmp_path):
    folder = with_settings("config.json", do_sample=True, temperature=0.6, eos_token_id=[2, 7])
    regraft.convert(folder, tmp_path / "hybrid")
    AutoModelForCausalLM.from_pretrained(tmp_path / "hybrid").save_pretrained(tmp_path / "saved")
    for model in (load_model(folder), AutoModelForCausalLM.from_pretrained(tmp_path / "saved")):
        assert (model.generation_config.do_sample, model.generation_config.temperature) == (True, 0.6)
        assert stop_tokens(model) == {2, 7}


def test_a_stop_token_that_a_surgery_sets_reaches_the_generation_config(tiny_llama, tmp_path):
    regraft.convert(tiny_llama, tmp_path / "out", [{"eos_token_id": [5, 6]}, {"pad_token_id": 0}])
    config = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (config.eos_token_id, config.pad_token_id, config.bos_token_id) == ([5, 6], 0, 1)


def test_stop_tokens_that_are_written_as_text_still_stop(with_settings):
    assert stop_tokens(load_model(with_settings(eos_token_id=["2", 7.0]))) == {2, 7}


@pytest.mark.parametrize(("key", "value"), [("max_new_tokens", -1), ("temperature", "n/a"), ("repetition_penalty", 0)])
def test_a_bad_setting_is_named(with_settings, key, value):
    with pytest.raises(regraft.UserError, match=key):
        load_model(with_settings(**{key: value}))
