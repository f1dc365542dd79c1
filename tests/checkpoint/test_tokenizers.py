"""A tokenizer gives its teacher's ids and chats beside any config."""

import base64
import json
import shutil

import pytest
from tokenizers import Tokenizer, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import regraft
from regraft.checkpoint.side_files import copy_side_files
from regraft.data.chat import ChatFormat
from regraft.errors import UserError
from regraft.execution.replies import encode_prompt
from regraft.model.tokenizer import load_tokenizer
from regraft.surgery.families import FAMILIES
from regraft.surgery.formats import OWN_SCHEMAS
from tests.surgery.test_families import edit_config
from tests.tiny import CHAT_TEMPLATE, save_tiny_llama, tiny_tokenizer

TEXT = "<s> hi</s> hi 12"
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]
STOCK_TYPES = [name for format, family in FAMILIES.items() if format not in OWN_SCHEMAS for name in family.model_types]


def sentencepiece_tokenizer():
    """The layout of older Llama and Mistral checkpoints, in which a normaliser adds the first space."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "h", "i", "▁h", "▁hi"]
    ids = {piece: index for index, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(ids, [("▁", "h"), ("▁h", "i")], unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def name_class(folder, name):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    del settings["tokenizer_class"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | ({"tokenizer_class": name} if name else {})))


@pytest.fixture
def llama(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "llama")


@pytest.mark.parametrize("model_type", STOCK_TYPES)
def test_the_class_that_transformers_gives_the_source_is_written_down(model_type, tmp_path):
    for layout in (sentencepiece_tokenizer, tiny_tokenizer):
        for named in (None, "LlamaTokenizerFast", "GPT2Tokenizer", "PreTrainedTokenizerFast"):
            source, out = (tmp_path / f"{side} {layout.__name__} {named}" for side in ("source", "out"))
            layout().save_pretrained(source)
            name_class(source, named)
            (source / "config.json").write_text(json.dumps({"model_type": model_type}))
            out.mkdir()
            copy_side_files(source, out)
            expected, found = (AutoTokenizer.from_pretrained(folder) for folder in (source, out))
            assert found.backend_tokenizer.to_str() == expected.backend_tokenizer.to_str(), source.name
            # Older releases take the name at its word.
            written = json.loads((out / "tokenizer_config.json").read_text())["tokenizer_class"]
            assert written.replace("PreTrainedTokenizerFast", "TokenizersBackend").startswith(type(expected).__name__)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_ids_survive_conversion_and_export(model_type, tmp_path):
    source = save_tiny_llama(tmp_path / "source", vocab_size=264)
    sentencepiece_tokenizer().save_pretrained(source)
    name_class(source, "LlamaTokenizer")
    edit_config(source, model_type=model_type, sliding_window=None)
    regraft.convert(source, tmp_path / "hybrid", {"decoder": {"block": {"mixer": {"window_size": 8}}}})
    regraft.export(tmp_path / "hybrid", tmp_path / "export", "transformers")
    ids = [AutoTokenizer.from_pretrained(tmp_path / name).encode(TEXT) for name in ("source", "hybrid", "export")]
    assert ids[0] == ids[1] == ids[2]


def save_tekken(folder):
    pieces = [*(bytes([byte]) for byte in range(256)), b"hi", b" hi"]
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    sizes = {"num_vocab_tokens": 258, "default_vocab_size": 288, "default_num_special_tokens": 30}
    config = {"pattern": r" ?\p{L}+|\p{N}|\s+|.", "version": "v3", **sizes}
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))


@pytest.mark.parametrize("alone", [True, False])
def test_tekken_gives_the_ids_and_prompts_of_mistral_common(tmp_path, alone):
    source = save_tiny_llama(tmp_path / "source", vocab_size=288)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (source / name).unlink()
    edit_config(source, model_type="mistral")
    save_tekken(source)
    native = AutoTokenizer.from_pretrained(source)
    assert type(native).__name__ == "MistralCommonBackend"
    if not alone:
        load_tokenizer(source).save_pretrained(source)
    regraft.convert(source, out := tmp_path / "out")
    assert AutoTokenizer.from_pretrained(out).encode("hi hi 12") == native.encode("hi hi 12")
    for folder in (source, out):
        tokenizer = load_tokenizer(folder)
        assert tokenizer.encode("hi hi 12") == native.encode("hi hi 12")
        assert encode_prompt(tokenizer, "hi") == native.apply_chat_template(CHAT[:1])["input_ids"]
        ((text, (reply,), _),) = ChatFormat(tokenizer).render(CHAT)
        assert text[reply.start : reply.stop] == "ho</s>"


def test_a_template_kept_only_in_chat_template_json(llama, tmp_path):
    (llama / "chat_template.json").write_text(json.dumps({"chat_template": "an older one"}))
    assert load_tokenizer(llama).chat_template == CHAT_TEMPLATE
    (llama / "chat_template.jinja").unlink()
    regraft.convert(llama, tmp_path / "out")
    assert load_tokenizer(llama).chat_template == "an older one"
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "an older one"
    (llama / "chat_template.json").write_text("{}")
    with pytest.raises(UserError, match="under the key chat_template"):
        load_tokenizer(llama)


def test_a_reply_keeps_its_spaces_whatever_the_config_asks(llama):
    vocabulary = {"[UNK]": 0, "x": 1, ".": 2}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    PreTrainedTokenizerFast(tokenizer_object=core, clean_up_tokenization_spaces=True).save_pretrained(llama)
    assert AutoTokenizer.from_pretrained(llama).decode([1, 2]) == "x."
    assert load_tokenizer(llama).decode([1, 2]) == "x ."


def test_a_token_past_the_embedding_is_spelled_out(llama, tiny_llama, cli):
    tokenizer = tiny_tokenizer()
    tokenizer.add_bos_token = True
    expected = tokenizer.encode("a <PAD><|end|>")
    tokenizer.add_special_tokens({"pad_token": "<PAD>"})
    tokenizer.save_pretrained(llama)
    status, _, err = cli("generate", llama, "a <PAD>", "--max-new-tokens", 1)
    assert status == 0 and "259 rows, and none for '<PAD>'" in err
    found = load_tokenizer(llama)
    assert (found.encode("a <PAD><|end|>"), found.chat_template, found.eos_token_id) == (expected, CHAT_TEMPLATE, 2)
    tokenizer.add_special_tokens({"eos_token": "<END>"})
    tokenizer.save_pretrained(llama)
    with pytest.raises(UserError, match="none for '<END>' or 1 more"):
        load_tokenizer(llama)


def test_a_tokenizer_of_a_larger_model_is_refused(tmp_path):
    with pytest.raises(UserError, match="cannot run with its tokenizer: the embedding has 200 rows"):
        load_tokenizer(save_tiny_llama(tmp_path, vocab_size=200))


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_truncated_file_is_a_message(llama, tmp_path, cli, name):
    (llama / name).write_bytes((llama / name).read_bytes()[:100])
    for command in (["generate", llama, "hi"], ["export", llama, tmp_path / "out", "--format", "transformers"]):
        status, _, err = cli(*command)
        assert status == 2 and name in err
