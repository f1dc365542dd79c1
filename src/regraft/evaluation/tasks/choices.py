"""Multiple choice, by the likelihood of each choice as a continuation of the question."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.data.chat import opening_tokens, shared_start


class ChoiceQuestion(NamedTuple):
    prompt: str
    choices: list[str]
    right: int
    subject: str = ""  # solved examples are taken from the same one


@dataclass(frozen=True)
class ChoiceTask:
    name: str
    questions: Sequence[ChoiceQuestion]
    solved: Sequence[ChoiceQuestion]
    shots: int

    def spans(
        self, question: ChoiceQuestion, tokenizer: PreTrainedTokenizerBase, limit: int
    ) -> list[tuple[list[int], range]]:
        """The tokens of the question with each choice, and the choice's place. A long text loses its beginning."""
        examples = [example for example in self.solved if example.subject == question.subject][: self.shots]
        about = f"These are multiple-choice questions about {question.subject}.\n\n" if question.subject else ""
        context = about + "".join(f"{one.prompt} {one.choices[one.right]}\n\n" for one in examples) + question.prompt
        texts = [context, *(f"{context} {choice}" for choice in question.choices)]
        asked, *answered = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        opening, spans = opening_tokens(tokenizer), []
        for tokens in answered:
            kept = opening + tokens[len(opening) - limit :]
            spans.append((kept, range(max(len(kept) - len(tokens) + shared_start(asked, tokens), 1), len(kept))))
        return spans
