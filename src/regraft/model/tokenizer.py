"""A model's tokenizer."""

import hashlib
import json
from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from regraft.checkpoint.tokenizer_files import implied_settings, vocabulary_file
from regraft.errors import UserError
from regraft.surgery.blueprint import Blueprint, ModelSource, as_blueprint
from regraft.terminal import say_once


def load_tokenizer(source: ModelSource, whole: bool = False) -> PreTrainedTokenizerBase:
    """Load the model's tokenizer. Added tokens that have no row in the embedding are left out, unless `whole`."""
    model = as_blueprint(source)
    vocabulary = vocabulary_file(model.folder)
    if not vocabulary:
        raise UserError(f"{model.location} has no tokenizer. Copy the original model's tokenizer files into it.")
    try:
        tokenizer = _read(vocabulary)
    except Exception as error:  # the tokenizers library raises no narrower class
        raise UserError(
            f"the tokenizer of {model.location} cannot be read ({error}). Fetch {vocabulary.name} and "
            "tokenizer_config.json again."
        ) from None
    # A reply is scored as it was written. Some tokenizers' configs ask to remove its spaces before punctuation.
    tokenizer.clean_up_tokenization_spaces = False
    if model.chat_templates:
        tokenizer.chat_template = model.chat_templates["default"]
    return tokenizer if whole else _within_embedding(tokenizer, model)


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    parts = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _read(vocabulary: Path) -> PreTrainedTokenizerBase:
    # mistral-common's own class has no offsets and takes no template, and training needs both.
    folder = vocabulary.parent
    tokenizer = AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, mistral_format=False, **implied_settings(folder)
    )
    if vocabulary.name == "tekken.json" and not tokenizer.chat_template:
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        tokenizer.chat_template = convert_tekken_tokenizer(str(vocabulary)).chat_template
        if not tokenizer.chat_template:
            say_once("Only mistral-common knows this model's chat format. Without it, this is taken for a base model.")
    return tokenizer


def _within_embedding(tokenizer: PreTrainedTokenizerBase, model: Blueprint) -> PreTrainedTokenizerBase:
    size = model.architecture.vocab_size
    past = sorted(token for token, index in tokenizer.get_vocab().items() if index >= size)
    if not past:
        return tokenizer
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    state["added_tokens"] = [token for token in state["added_tokens"] if token["id"] < size]
    core = Tokenizer.from_str(json.dumps(state))
    problem = f"embedding has {size:,} rows, and none for {past[0]!r}"
    if len(past) > 1:
        problem += f" or {len(past) - 1:,} more"
    if max(core.get_vocab().values()) >= size or tokenizer.bos_token in past or tokenizer.eos_token in past:
        raise UserError(
            f"{model.location} cannot run with its tokenizer: the {problem}. Use the tokenizer that it was trained "
            "with, or call resize_token_embeddings in transformers."
        )
    say_once(f"The {problem}. Where a text holds such a token, it is spelled in ordinary ones.")
    special = {role: token for role, token in tokenizer.special_tokens_map.items() if token not in past}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=tokenizer.chat_template, **special)


def common_tokenizer(student: Blueprint, teacher: Blueprint | None) -> PreTrainedTokenizerBase:
    """The student's tokenizer. Two models can be compared only if each token id means the same to both."""
    tokenizer = load_tokenizer(student)
    if teacher is not None:
        check_tokenizers(load_tokenizer(teacher), tokenizer)
        check_vocabularies(tokenizer, teacher.architecture.vocab_size, student.architecture.vocab_size)
    return tokenizer


def check_tokenizers(teacher: PreTrainedTokenizerBase, student: PreTrainedTokenizerBase) -> None:
    """Refuse tokenizers that do not give every token the same id."""
    theirs, ours = teacher.get_vocab(), student.get_vocab()
    if theirs == ours:
        return
    _, token = min((index, token) for token, index in theirs.items() ^ ours.items())
    in_teacher, in_student = (f"id {ids[token]}" if token in ids else "absent" for ids in (theirs, ours))
    raise UserError(
        f"The teacher and the student have different tokenizers: {token!r} is {in_teacher} in the teacher's "
        f"and {in_student} in the student's. Use a teacher with the student's tokenizer, such as its source."
    )


def check_vocabularies(tokenizer: PreTrainedTokenizerBase, teacher_size: int, student_size: int) -> None:
    """Refuse models whose common logits do not cover the tokens. One family often pads its heads to several sizes."""
    if teacher_size != student_size and min(teacher_size, student_size) < len(tokenizer):
        raise UserError(
            f"The teacher's vocabulary has {teacher_size:,} entries and the student's {student_size:,}, "
            f"but both must cover the tokenizer's {len(tokenizer):,} tokens."
        )
