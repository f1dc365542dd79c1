"""A training text is the prompt that the model meets in use, then the reply as it would write it."""

import json

import pytest
from tokenizers import AddedToken

from regraft.data.chat import ChatFormat
from regraft.data.documents import after_trace
from regraft.data.stream import TokenStream
from regraft.errors import UserError
from regraft.model.template_options import with_options
from tests.data.samples import chat, documents_in, supervised, write_jsonl
from tests.data.test_chats import with_template

# What each ends a turn with.
REAL = {
    "llama3_1": "<|eot_id|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "deepseekv3": "<｜end▁of▁sentence｜>",
    "gemma3": "<end_of_turn>",
    "phi3_5": "<|end|>",
    "phi_4": "<|im_end|>",
    "mistral_v2v3": "<|end|>",
    "mistral_v3_tekken": "<|end|>",
    "mistral_v7_tekken": "<|end|>",
}
# As Apriel 1.6's does, it opens the trace in its prompt, closes it in words, and leaves the last turn open.
OPEN_ENDED = (
    "{% for m in messages %}<|{{ m.role }}|>\n"
    "{{ m.content if loop.last else m.content.split('[BEGIN FINAL RESPONSE]')[-1] | trim }}"
    "{{ '\n<|end|>\n' if m.role == 'assistant' and not loop.last else '' }}{% endfor %}"
    "{{ '<|assistant|>\nHere are my reasoning steps:\n' if add_generation_prompt else '' }}"
)
UNKNOWN_MARKERS = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.reasoning_content %}<plan>{{ m.reasoning_content }}</plan>"
    "{% endif %}{{ m.content }}<|end|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt else '' }}"
)
SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "clock", "description": "Tells the time", "parameters": {}}}]
CALL = {"id": "call_8f3a", "type": "function", "function": {"name": "clock", "arguments": {"zone": "UTC"}}}
TRACED = "<think>\nAdd them.\n</think>\n\nFour."


@pytest.fixture
def real(shared):
    return lambda name: with_template((shared / "templates" / f"{name}.jinja").read_text())


def prompt_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


def turns(tokenizer, messages, *arguments, **keywords):
    """Each reply, with all that stands before it."""
    texts = ChatFormat(tokenizer).render(messages, *arguments, **keywords)
    return [(each.text[: at.start], each.text[at.start : at.stop]) for each in texts for at in each.replies]


@pytest.mark.parametrize("replies", [("Four.", "Six."), (TRACED, "<think>\nAgain.\n</think>\n\nSix.")])
@pytest.mark.parametrize("name", REAL)
def test_each_reply_follows_its_own_prompt(real, name, replies):
    tokenizer, messages = real(name), [SYSTEM, *chat("2 + 2?", replies[0], "3 + 3?", replies[1])]
    found = turns(tokenizer, messages)
    assert [prompt for prompt, _ in found] == [prompt_of(tokenizer, messages[:at]) for at in (2, 4)]
    for (prompt, written), reply in zip(found, replies, strict=True):
        assert (prompt + written).endswith(reply + REAL[name]) and "Be brief." in prompt
        turn = (prompt + written).rpartition("?")[2]
        assert turn.count("<think>") == turn.count("</think>") <= 1


@pytest.mark.parametrize("name", REAL)
def test_a_trace_that_is_cut_off_is_just_what_the_model_wrote(real, name):
    tokenizer, cut = real(name), "<think>\nFirst, pears"
    prompt = prompt_of(tokenizer, chat("Why?"))
    (text,) = ChatFormat(tokenizer).render(chat("Why?", cut), finished=False)
    assert (
        text.text.startswith(prompt) and text.text.endswith(cut) and text.text.partition("Why?")[2].count("think>") == 1
    )


@pytest.mark.parametrize("name", sorted(REAL.keys() - {"gemma3", "phi3_5", "phi_4", "mistral_v7_tekken"}))
def test_tool_calls_take_the_template_s_own_form_whatever_their_ids(real, name):
    result = {"role": "tool", "tool_call_id": CALL["id"], "content": "12:00"}
    messages = [
        *chat("Time?"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        result,
        *chat("", "Noon.")[1:],
    ]
    tokenizer = real(name)
    (first, call), (second, answer) = turns(tokenizer, messages, TOOLS)
    assert first == prompt_of(tokenizer, messages[:1], tools=TOOLS) and "12:00" in second
    assert "clock" in call and "UTC" in call and call.endswith(REAL[name]) and answer.endswith(f"Noon.{REAL[name]}")
    assert ("<tool_call>" in call) == name.startswith("qwen")


@pytest.mark.parametrize(("name", "texts"), [("llama3_1", 1), ("qwen3", 2), ("mistral_v2v3", 2)])
def test_turns_share_a_text_unless_the_template_rewrites_the_earlier_ones(real, name, texts):
    assert len(ChatFormat(real(name)).render([SYSTEM, *chat("One?", TRACED, "Two?", TRACED)])) == texts


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (OPEN_ENDED, "Add them.\n[BEGIN FINAL RESPONSE]\nFour.\n<|end|>"),
        (UNKNOWN_MARKERS, "<plan>Add them.</plan>Four.<|end|>"),
        ("{# [/THINK] #}" + UNKNOWN_MARKERS, "[THINK]Add them.[/THINK]Four.<|end|>"),
    ],
)
def test_a_trace_gets_the_model_s_own_markers(template, written):
    tokenizer = with_template(template)
    assert turns(tokenizer, chat("2 + 2?", TRACED)) == [(prompt_of(tokenizer, chat("2 + 2?")), written)]


@pytest.mark.parametrize("ended", [True, False])
@pytest.mark.parametrize(
    ("template", "start", "rest"),
    [
        ("qwen3", "<think>\nHm.", "\n</think>\n\nFour."),
        ("qwen3_5_think", "Hm.", "\n</think>\n\nFour."),
        ("deepseekv3", "Hm.", "</think>Four."),
        (OPEN_ENDED, "Hm.", "\n[BEGIN FINAL RESPONSE]\nFour."),
        ("{# [/THINK] #}" + UNKNOWN_MARKERS, "[THINK]Hm.", "[/THINK]Four."),
    ],
)
def test_what_a_model_generates_is_trained_on_as_it_was_written(real, template, start, rest, ended):
    tokenizer, written = real(template) if template in REAL else with_template(template), start + rest * ended
    tokenizer.add_tokens([AddedToken(marker, special=True) for marker in ("[THINK]", "[/THINK]")])
    format = ChatFormat(tokenizer)
    reply = tokenizer(written, add_special_tokens=False).input_ids + [0] * ended
    content, _ = format.reply_text(format.prompt(chat("2 + 2?")), reply, stop={0})
    ((_, trained),) = turns(tokenizer, chat("2 + 2?", content), finished=ended)
    assert format.thinks and after_trace(content) == "Four." * ended
    assert trained.startswith(written) and (ended or trained == written)


@pytest.mark.parametrize("options", [["enable_thinking=False"], {"enable_thinking": False}])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_thinking_can_be_turned_off(real, name, options):
    tokenizer = with_options(real(name), options)
    expected = prompt_of(real(name), chat("2 + 2?"), enable_thinking=False)
    assert turns(tokenizer, chat("2 + 2?", TRACED)) == [(expected, "Four.<|im_end|>")]
    assert not ChatFormat(tokenizer).thinks


def test_a_row_may_have_options_of_its_own(real, tmp_path):
    row = {"messages": chat("2 + 2?", "Four."), "chat_template_kwargs": json.dumps({"enable_thinking": False})}
    stream = TokenStream([write_jsonl(tmp_path / "a.jsonl", [row])], real("qwen3"), length=200, loss_on="replies")
    assert supervised(stream.take(1), real("qwen3")).startswith("Four.<|im_end|>")


def test_an_option_that_the_template_lacks_is_refused(real):
    with pytest.raises(UserError, match="Did you mean 'enable_thinking'"):
        with_options(real("qwen3"), ["enable_thinkng=false"])


def test_no_token_holds_the_end_of_a_prompt_and_the_start_of_its_reply(real, tmp_path):
    tokenizer = real("qwen3_5_think")
    tokenizer.add_tokens(["\n\n"])
    stream = TokenStream([write_jsonl(tmp_path / "a.jsonl", [chat("Hi", "Yes.")])], tokenizer, length=200)
    prompt = ChatFormat(tokenizer).prompt(chat("Hi"))
    assert stream.take(1).input_ids[0, : len(prompt)].tolist() == prompt


def test_a_history_that_is_repeated_is_scored_once(real, tmp_path):
    path, tokenizer = write_jsonl(tmp_path / "a.jsonl", [chat("One?", TRACED, "Two?", TRACED)]), real("qwen3")
    batch = TokenStream([path], tokenizer, length=999, repeat=False).take(9)
    assert len(documents_in(batch, tokenizer)) == 2 and supervised(batch, tokenizer).count("One?") == 1
