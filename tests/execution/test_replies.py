"""`regraft generate`: where its prompts come from, chats, and the teacher's replies."""

import io
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import regraft
import regraft.model
from regraft.model.backbone import Backbone
from regraft.surgery.placement import per_layer
from regraft.terminal import printable
from tests.tiny import CHAT_TEMPLATE

SHORT = ["--max-new-tokens", 12]
TURNS = ["Name a colour.", "Another?", "Why?"]
FORGETFUL = CHAT_TEMPLATE.replace("message.content", "'…' if message.role == 'assistant' else message.content")


@pytest.fixture(autouse=True)
def exact_arithmetic(monkeypatch):
    monkeypatch.setenv("REGRAFT_DTYPE", "float32")


@pytest.fixture(scope="module")
def hybrid(tiny_llama, tmp_path_factory):
    mixers = [None, {"window_size": 5}, {"type": "gdn"}, None]
    regraft.convert(tiny_llama, out := tmp_path_factory.mktemp("hybrid") / "out", per_layer(mixers))
    return out


@pytest.fixture
def with_template(hybrid, tmp_path):
    def build(template):
        file = shutil.copytree(hybrid, tmp_path / "model") / "chat_template.jinja"
        file.write_text(template, encoding="utf-8") if template else file.unlink()
        return file.parent

    return build


@pytest.fixture
def stdin(monkeypatch):
    return lambda content: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))


def reply(folder, *texts, system=None):
    """By transformers, from the whole chat. The texts are the user's and the assistant's in turn."""
    messages = [{"role": "system", "content": system}] * bool(system)
    messages += [{"role": "assistant" if turn % 2 else "user", "content": text} for turn, text in enumerate(texts)]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=12)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).rstrip("\ufffd")


def whole_chat(folder, system=None):
    texts = []
    for turn in TURNS:
        texts += [turn, reply(folder, *texts, turn, system=system)]
    return texts


def lines(*texts):
    return "".join(f"{printable(text)}\n" for text in texts)


@pytest.mark.parametrize("content", ["Café\nnoir", "\ufeffCafé\r\nnoir\r\n", "Café\rnoir\r", "Café\nnoir\n\n"])
def test_a_prompt_is_read_as_users_save_it(cli, hybrid, stdin, tmp_path, content):
    (file := tmp_path / "prompt.txt").write_bytes(content.encode())
    expected = lines(reply(hybrid, "Café\nnoir"))
    for source in (["--prompt-file", file], ["-"], ["--prompt-file", "-"]):
        stdin(content.encode())
        assert cli("generate", hybrid, *source, *SHORT)[:2] == (0, expected)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_named(cli, hybrid, stdin, tmp_path, encoding):
    content = ("Café" if encoding == "cp1252" else "Cafe").encode(encoding)
    (file := tmp_path / "prompt.txt").write_bytes(content)
    for source, origin in ((["--prompt-file", file], file), (["-"], "standard input"), (["--chat"], "standard input")):
        stdin(content)
        assert cli("generate", hybrid, *source) == (2, "", f"error: {origin} is not UTF-8 text. Save it as UTF-8.\n")


def test_in_python_a_dash_is_a_prompt(hybrid):
    assert "".join(regraft.generate(hybrid, "-", max_new_tokens=12)) == reply(hybrid, "-")


def test_the_system_prompt_comes_first(cli, hybrid):
    expected = reply(hybrid, "Hi", system="Be brief.")
    assert expected != reply(hybrid, "Hi")
    assert cli("generate", hybrid, "Hi", "--system", "Be brief.", *SHORT)[:2] == (0, lines(expected))


@pytest.mark.parametrize(
    "template", [CHAT_TEMPLATE, FORGETFUL, "{{ messages | length }}" + CHAT_TEMPLATE], ids=["plain", "forgetful", "new"]
)
def test_a_chat_answers_as_if_it_read_its_whole_history(cli, with_template, stdin, template):
    model = with_template(template)
    expected = lines(*whole_chat(model, "Be brief.")[1::2])
    stdin("\r\n\r\n".join(TURNS[1:]).encode())
    assert cli("generate", model, TURNS[0], "--chat", "--system", "Be brief.", *SHORT)[:2] == (0, expected)


def test_a_chat_prefills_each_token_once_even_if_replies_are_rewritten(with_template, monkeypatch):
    model, widths, forward = with_template(FORGETFUL), [], Backbone.forward

    def counted(self, input_ids, *args, **kwargs):
        widths.append(input_ids.shape[1])
        return forward(self, input_ids, *args, **kwargs)

    monkeypatch.setattr(Backbone, "forward", counted)
    list(regraft.generate(model, chat=["long " * 40, "a", "b"], max_new_tokens=12))
    assert 200 < sum(widths) < 400


def test_a_turn_is_not_read_until_the_last_is_answered(hybrid):
    turns = iter(TURNS)
    next(piece for piece in regraft.generate(hybrid, chat=turns, max_new_tokens=4) if piece.ends_reply)
    assert list(turns) == TURNS[1:]


def test_the_teacher_answers_the_same_messages(cli, hybrid, tiny_llama, stdin):
    texts, expected = whole_chat(hybrid), ""
    for turn in (1, 3, 5):
        theirs = reply(tiny_llama, *texts[:turn])
        expected += lines(f"==> {hybrid} <==", texts[turn], f"==> {tiny_llama} (teacher) <==", theirs)
    stdin("\n".join(TURNS).encode())
    assert cli("generate", hybrid, "--chat", "--teacher", tiny_llama, *SHORT)[:2] == (0, expected)


def test_a_terminal_shows_the_replies_side_by_side(monkeypatch, capsys):
    from regraft.cli.conversation import show_beside
    from regraft.execution.replies import ReplyText

    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    pieces = [
        ReplyText("[red]"),
        ReplyText("\n", ends_reply=True),
        ReplyText("blue", True),
        ReplyText("\n", True, True),
    ]
    show_beside(iter(pieces), "ours", "theirs")
    assert any("[red]" in line and "blue" in line for line in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give a prompt"),
        (["-"], "prompt is empty"),
        (["Hi", "--prompt-file", "a.txt"], "not both"),
        (["--prompt-file", "absent.txt"], "cannot read absent.txt"),
        (["Hi", "--system", " "], "system prompt is empty"),
        (["Hi", "--raw", "--chat"], "--raw leaves out"),
        (["caf\udce9"], "not UTF-8"),
    ],
)
def test_bad_requests(cli, hybrid, stdin, arguments, message):
    stdin(b"\n")
    status, out, err = cli("generate", hybrid, *arguments)
    assert (status, out) == (2, "") and message in err


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ messages[-1].content }}", "drops the system prompt"),
        ("{{ raise_exception('System role not supported') }}", "System role not supported"),
    ],
)
def test_a_system_prompt_is_never_lost_in_silence(cli, with_template, template, message):
    status, _, err = cli("generate", with_template(template), "Hi", "--system", "Be brief.")
    assert status == 2 and message in err


def test_a_chat_that_outgrows_the_model_stops(cli, hybrid, stdin):
    stdin((b"x" * 300 + b"\n") * 2)
    status, out, err = cli("generate", hybrid, "--chat", *SHORT)
    assert (status, out) == (2, lines(reply(hybrid, "x" * 300))) and "The chat has" in err


@pytest.mark.parametrize("temperature", [1e-19, 1e-38, 1e-45, 1e-300])
def test_a_temperature_near_zero_is_greedy(cli, hybrid, temperature):
    assert cli("generate", hybrid, "Hi", "--temperature", temperature, *SHORT)[:2] == (0, lines(reply(hybrid, "Hi")))


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.self_attn.k_proj.weight"])
def test_damaged_weights_are_named(cli, tiny_llama, tmp_path, temperature, name):
    file = shutil.copytree(tiny_llama, tmp_path / "model") / "model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    weights[name][0] = torch.nan
    save_file(weights, file)
    status, out, err = cli("generate", file.parent, "Hi", "--temperature", temperature)
    assert (status, out) == (2, "") and "not finite" in err
