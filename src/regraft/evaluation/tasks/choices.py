"""Multiple choice, by the likelihood of each choice as a continuation of the question."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from regraft.data.chat import opening_tokens, shared_start
from regraft.evaluation.scoring import score_spans
from regraft.evaluation.tasks.marks import Marks
from regraft.execution.ranks import share
from regraft.model import RegraftForCausalLM
from regraft.terminal import progress

_QUESTIONS_AT_ONCE = 64


class ChoiceQuestion(NamedTuple):
    prompt: str
    choices: list[str]
    right: int
    subject: str = ""  # solved examples are taken from the same one


@dataclass(frozen=True)
class ChoiceTask:
    """Choices are compared by log-probability per character, so that a long one is at no disadvantage."""

    name: str
    questions: Sequence[ChoiceQuestion]
    solved: Sequence[ChoiceQuestion]
    shots: int

    def run(self, model: RegraftForCausalLM, tokenizer: PreTrainedTokenizerBase) -> Marks:
        correct, loss, longest = [], 0.0, 0
        limit = model.config.max_position_embeddings
        starts = range(0, len(self.questions), _QUESTIONS_AT_ONCE)
        groups = [self.questions[start : start + _QUESTIONS_AT_ONCE] for start in starts]

        def score(group: Sequence[ChoiceQuestion]) -> tuple[Sequence[torch.Tensor], int]:
            spans = [span for question in group for span in self._spans(question, tokenizer, limit)]
            totals = score_spans(model, spans)[0].split([len(question.choices) for question in group])
            return totals, max(len(tokens) for tokens, _ in spans)

        with progress(self.name, len(self.questions), "questions") as shown:
            for group, (scores, length) in zip(groups, share(groups, score), strict=True):
                longest = max(longest, length)
                for question, totals in zip(group, scores, strict=True):
                    lengths = torch.tensor([max(len(choice), 1) for choice in question.choices])
                    correct.append(int((totals / lengths).argmax()) == question.right)
                    loss -= float(totals.log_softmax(0)[question.right])
                shown.advance(len(group))
        return Marks(correct, longest, loss / len(correct))

    def _spans(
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
