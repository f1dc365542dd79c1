import json

import pytest

from regraft.data.chat import ChatFormat
from regraft.evaluation.tasks import load_own_task
from tests.data.samples import write_jsonl
from tests.tiny import tiny_tokenizer

CITY = {"city": {"type": "string"}, "days": {"type": "integer"}, "unit": {"type": "string", "default": "C"}}
WEATHER = {"name": "weather", "description": "Forecast", "parameters": {"type": "object", "properties": CITY}}
OSLO, ROME = {"city": "Oslo", "days": 2}, {"city": "Rome", "days": 1}
ASKED = {"question": "Oslo, for two days?", "tools": [WEATHER]}
JSON = json.dumps(OSLO)


def call(arguments, name="weather"):
    return {"name": name, "arguments": arguments}


def hermes(*calls):
    return "\n".join(f"<tool_call>\n{json.dumps(each)}\n</tool_call>" for each in calls)


@pytest.fixture
def question(tmp_path, tokenizer):
    def load(*rows, tokenizer=tokenizer):
        return load_own_task("mine", str(write_jsonl(tmp_path / "a.jsonl", rows)), tokenizer).questions[0]

    return load


@pytest.mark.parametrize(
    "row",
    [
        ASKED | {"expected_tool_calls": [call(OSLO)]},
        ASKED | {"tool_calls": [{"type": "function", "function": call(JSON)}]},
        ASKED | {"answer": call(OSLO)},
        ASKED | {"answer": hermes(call(OSLO))},
        ASKED | {"expected_tool": "weather", "expected_arguments": JSON},
        ASKED | {"ground_truth": ["weather(city='Oslo', days=2)"]},
        {"query": "Oslo?", "tools": json.dumps([WEATHER]), "answers": json.dumps([call(OSLO)])},
        {
            "request": "Oslo?",
            "tool": WEATHER,
            "arguments": {"city": ["Oslo", "Christiania"], "days": [2], "unit": ["", "K"]},
        },
        {
            "question": [[{"role": "user", "content": "Oslo?"}]],
            "function": [WEATHER],
            "ground_truth": [{"weather": {"city": ["Oslo"], "days": [2]}}],
        },
        {
            "messages": [
                {"role": "user", "content": "Oslo?"},
                {"role": "assistant", "tool_calls": [{"function": call(JSON)}]},
            ],
            "tools": [{"type": "function", "function": WEATHER}],
        },
        {"input": "Oslo?", "expected_output": "Rain", "expected_tools": [{"name": "weather", "inputParameters": OSLO}]},
        {
            "user_input": [
                {"type": "human", "content": "Oslo?"},
                {"type": "ai", "content": "", "tool_calls": [{"name": "weather", "args": ROME}]},
                {"type": "tool", "content": "Rain"},
                {"type": "ai", "content": "It rains."},
            ],
            "reference_tool_calls": [{"name": "weather", "args": OSLO}],
        },
    ],
)
def test_the_expected_call_in_every_layout(question, row):
    asked = question(row)
    assert [message["role"] for message in asked.messages] == ["user"]
    assert [tool["function"]["name"] for tool in asked.tools] == ["weather"]
    assert [asked.marker(reply) for reply in (hermes(call(OSLO)), hermes(call(ROME)), "Oslo, 2")] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    "reply",
    [
        f"<think>Rome?</think>Let me look.\n{hermes(call(OSLO))}",
        json.dumps({"name": "weather", "parameters": OSLO}),
        f"```json\n{json.dumps(call(JSON))}\n```",
        f"[TOOL_CALLS]{json.dumps([call(OSLO)])}",
        f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{JSON}",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{JSON}\n```<｜tool▁call▁end｜>",
        f"<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>",
        f"<function=weather>{JSON}</function>",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        f"json<|message|>{JSON}",
        f"<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{JSON}<|tool_call_end|>",
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>",
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>days</arg_key>\n"
        "<arg_value>2</arg_value>\n</tool_call>",
        '<invoke name="weather"><parameter name="city">Oslo</parameter><parameter name="days">2</parameter></invoke>',
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
        '[weather(days=2, city="Oslo")]',
    ],
)
def test_the_models_call_in_every_format(question, reply):
    marker = question(ASKED | {"tool_calls": [call(OSLO)]}).marker
    assert marker(reply) and not marker(reply.replace("Oslo", "Rome"))
    assert not question(ASKED | {"tool_calls": []}).marker(reply)
    assert not question(ASKED | {"answer": "Oslo"}).marker(reply)


@pytest.mark.parametrize(
    ("wanted", "reply", "right"),
    [
        ([OSLO], hermes(call({"days": 2.0, "city": "oslo", "unit": "C"})), True),
        ([OSLO | {"days": "2"}], hermes(call(OSLO)), True),
        ([OSLO | {"unit": "C"}], hermes(call(OSLO)), True),
        ([OSLO], hermes(call(OSLO | {"unit": "F"})), False),
        ([OSLO], hermes(call(OSLO | {"days": "2"})), False),
        ([ROME], hermes(call(ROME | {"days": True})), False),
        ([OSLO], hermes(call({"city": "Oslo"})), False),
        ([OSLO], hermes(call(OSLO, "climate")), False),
        ([OSLO], hermes(call(OSLO), call(OSLO)), False),
        ([OSLO], hermes(call(OSLO), call(ROME))[:-20], False),
        ([OSLO, ROME], hermes(call(ROME), call(OSLO)), True),
        ([OSLO, ROME], hermes(call(OSLO)), False),
        ([], 'Which city? For example {"name": "Oslo"}.', True),
        ([], '<tool_call>{"name": "wea', False),
    ],
)
def test_calls_are_compared_as_values(question, wanted, reply, right):
    assert question(ASKED | {"tool_calls": [*map(call, wanted)]}).marker(reply) == right


@pytest.mark.parametrize(
    "name", ["llama3_1", "qwen2_5", "qwen3", "qwen3_5_think", "deepseekv3", "mistral_v3_tekken", "gemma3"]
)
def test_what_a_real_template_writes_is_read_back(question, shared, name):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (shared / "templates" / f"{name}.jinja").read_text()
    tokenizer.add_tokens(
        ["[TOOL_CALLS]", "<tool_call>", "<｜tool▁sep｜>", "<｜tool▁call▁begin｜>"], special_tokens=True
    )
    asked, chat = question(ASKED | {"tool_calls": [call(OSLO)]}, tokenizer=tokenizer), ChatFormat(tokenizer)

    def mark(arguments):
        reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call(arguments)}]}
        text, (written,), _ = chat.render([*asked.messages, reply], asked.tools)[-1]
        tokens = tokenizer(text[written.start : written.stop], add_special_tokens=False).input_ids
        return asked.marker(chat.reply_text(asked.prompt(chat), tokens, ())[0])

    assert mark(OSLO) and not mark(ROME)


def test_a_tokenizers_own_response_template_reads_its_format(question):
    tokenizer = tiny_tokenizer()
    function = {"name": "{name}", "arguments": "{content}"}
    calls = {"open_pattern": r"@(?P<name>\w+) ", "close": ";", "repeats": True, "content": "json"}
    fields = {
        "tool_calls": calls | {"transform": {"type": "function", "function": function}},
        "content": {"content": "text"},
    }
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    marker = question(ASKED | {"tool_calls": [call(OSLO)]}, tokenizer=tokenizer).marker
    assert marker(f"@weather {JSON};") and not marker("@weather {oops;")
