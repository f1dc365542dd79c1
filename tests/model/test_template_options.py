"""Options of the chat template are saved with the model."""

import json

import pytest
from jinja2 import Environment, meta
from transformers import AutoTokenizer

import regraft
from regraft.checkpoint.chat_templates import saved_options, with_defaults
from regraft.model.template_options import with_options, with_template_options
from regraft.model.tokenizer import load_tokenizer, tokenizer_fingerprint
from regraft.surgery.blueprint import open_model
from tests.tiny import CHAT_TEMPLATE, save_tiny_llama

THINKING = (
    "\n" + CHAT_TEMPLATE + "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
)
OFF = ["enable_thinking=false"]


def teacher_with(folder, stored_as="chat_template.jinja"):
    save_tiny_llama(folder, num_hidden_layers=1)
    (folder / "chat_template.jinja").unlink()
    named = [{"name": "default", "template": THINKING}, {"name": "tool_use", "template": f"Tools. {THINKING}"}]
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    name, content = {
        "chat_template.jinja": (stored_as, THINKING),
        "chat_template.json": (stored_as, json.dumps({"chat_template": THINKING})),
        "tokenizer_config.json": (stored_as, json.dumps(settings | {"chat_template": THINKING})),
        "several": ("tokenizer_config.json", json.dumps(settings | {"chat_template": named})),
    }[stored_as]
    (folder / name).write_text(content)
    return open_model(folder)


def prompt(tokenizer, **options):
    return tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False, **options)


@pytest.mark.parametrize("stored_as", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json", "several"])
def test_what_is_written_has_the_options_and_a_caller_can_override_them(tmp_path, stored_as):
    teacher = teacher_with(tmp_path / "teacher", stored_as)
    hybrid = with_template_options(teacher, OFF).apply({"decoder": {"block": {"mixer": {"window_size": 4}}}})
    hybrid.write(tmp_path / "out")
    plain, saved = load_tokenizer(teacher), AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=False)

    for tools in (None, [{"name": "add"}]):
        assert prompt(saved, tools=tools) == prompt(plain, tools=tools, enable_thinking=False)
        assert prompt(saved, tools=tools, enable_thinking=True) == prompt(plain, tools=tools)
    assert prompt(with_options(load_tokenizer(tmp_path / "out"), ["enable_thinking=true"])) == prompt(plain)
    assert "chat_template" not in json.loads((tmp_path / "out" / "tokenizer_config.json").read_text())
    assert tokenizer_fingerprint(load_tokenizer(hybrid)) == tokenizer_fingerprint(with_options(plain, OFF))


def test_the_teacher_replies_in_the_mode_of_the_hybrid(tmp_path):
    with_template_options(teacher_with(tmp_path / "teacher"), OFF).write(tmp_path / "out")

    def reply(**options):
        return "".join(regraft.generate(tmp_path / "teacher", "Hi", max_new_tokens=12, **options))

    pieces = list(regraft.generate(tmp_path / "out", "Hi", teacher=tmp_path / "teacher", max_new_tokens=12))
    theirs = "".join(piece for piece in pieces if piece.from_teacher and not piece.ends_reply)
    assert theirs == reply(template_options=OFF) != reply()


def test_any_value_is_read_back_and_saving_it_again_changes_nothing():
    options = {"effort": 'it\'s "high") %}\n', "budget": 5, "tools": ["a", "b"], "date": None}
    template = with_defaults(THINKING, options)
    assert saved_options(template) == options
    assert with_defaults(template, options) == template
    assert saved_options("{% set effort = effort | default(other) %}{{ '' }}") == {}


def test_a_saved_option_is_still_an_input_of_the_template():
    """vLLM passes on only the chat_template_kwargs that Jinja finds undeclared."""
    template = Environment().parse(with_defaults(THINKING, {"enable_thinking": False}))
    assert "enable_thinking" in meta.find_undeclared_variables(template)
