"""A user's own task. Its questions are put through the chat template, as they would be in use."""

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from regraft.data.chat import ChatFormat, shared_start
from regraft.data.documents import BadRow, after_trace, located, split_trace
from regraft.errors import UserError
from regraft.evaluation.answering import reply_to
from regraft.evaluation.scoring import finite
from regraft.evaluation.tasks.catalogue import scored_rows
from regraft.evaluation.tasks.marks import MATCHERS, Marks
from regraft.evaluation.tasks.own_rows import OwnQuestion, own_rows, parse_questions
from regraft.execution.head import Logits
from regraft.execution.ranks import share
from regraft.model import RegraftForCausalLM
from regraft.model.cache import HybridCache
from regraft.terminal import progress, say, say_once

MATCHES = (*MATCHERS, "choice")
_LONG_ANSWER = 20  # words; two models seldom write so many alike


@dataclass(frozen=True)
class OwnTask:
    name: str
    questions: Sequence[OwnQuestion]
    match: str
    answer_tokens: int
    shots: int = 0

    @classmethod
    def load(cls, name: str, source: str, match: str | None, limit: int, answer_tokens: int, seed: int) -> "OwnTask":
        """`limit` of the questions in `source`, drawn at random and kept in their order."""
        if not (questions := parse_questions(scored_rows(source, own_rows))):
            raise UserError(f"{source} holds no questions.")
        match = match or _default_match(questions)
        if match == "choice" and (bare := next((each for each in questions if not each.choices), None)):
            raise UserError(f"{bare.place}: it has no 'choices', which --match choice needs.")
        wordy = sum(min(len(answer.split()) for answer in each.answers) > _LONG_ANSWER for each in questions)
        if match != "choice" and wordy:
            say_once(
                f"{name}: {wordy:,} of the answers have over {_LONG_ANSWER} words, and a reply must repeat every one. "
                f"To measure on free text, use --data {source} --replies-only."
            )
        if len(questions) > limit:
            say_once(f"{name}: asking {limit:,} of its {len(questions):,} questions. Raise --limit for more.")
            questions = sorted(random.Random(seed).sample(questions, limit), key=lambda each: each.row)
        return cls(name, questions, match, answer_tokens)

    def check(self, tokenizer: PreTrainedTokenizerBase, limit: int) -> None:
        """Refuse a chat that the template rejects, or that leaves no room for its answer. Nothing is cut to fit."""
        chat = ChatFormat(tokenizer)
        for each in self.questions:
            with located(each.place):
                replies = each.choices if self.match == "choice" else [min(each.answers, key=len)]
                if (length := max(map(len, _answered(each, replies, chat, tokenizer)))) > limit:
                    raise BadRow(f"with its answer it has {length:,} tokens, past the model's limit of {limit:,}")

    def run(self, model: RegraftForCausalLM, tokenizer: PreTrainedTokenizerBase) -> Marks:
        return self._choose(model, tokenizer) if self.match == "choice" else self._write(model, tokenizer)

    def _write(self, model: RegraftForCausalLM, tokenizer: PreTrainedTokenizerBase) -> Marks:
        chat, matches = ChatFormat(tokenizer), MATCHERS[self.match]
        prompts = [chat.prompt(each.chat, each.tools) for each in self.questions]
        replies = reply_to(model, tokenizer, prompts, self.answer_tokens, self.name)
        unfinished = [reply.text for reply in replies if not reply.ended]
        thinking = sum(split_trace(text) is not None and not after_trace(text) for text in unfinished)
        if thinking:
            say(f"{self.name}: {thinking:,} replies ran out of tokens while reasoning. Raise --answer-tokens.")
        correct = [
            any(matches(after_trace(reply.text), answer) for answer in each.answers)
            for reply, each in zip(replies, self.questions, strict=True)
        ]
        return Marks(correct, max(reply.text_length for reply in replies), replies=[reply.text for reply in replies])

    def _choose(self, model: RegraftForCausalLM, tokenizer: PreTrainedTokenizerBase) -> Marks:
        """Pick the choice with the highest total log-probability.

        The prompt lists the choices, so a long one costs little after its first tokens.
        """
        chat = ChatFormat(tokenizer)

        def choose(question: OwnQuestion) -> tuple[str, int]:
            texts = _answered(question, question.choices, chat, tokenizer)
            totals = score_endings(model, texts)
            return question.choices[totals.index(max(totals))], max(map(len, texts))

        replies, longest = [], 0
        with progress(self.name, len(self.questions), "questions") as shown:
            for reply, length in share(self.questions, choose):
                replies.append(reply)
                longest = max(longest, length)
                shown.advance()
        correct = [reply in each.answers for reply, each in zip(replies, self.questions, strict=True)]
        return Marks(correct, longest, replies=replies)


@torch.no_grad()
def score_endings(model: RegraftForCausalLM, texts: Sequence[list[int]]) -> list[float]:
    """The log-probability of each text after the start that they share, which is prefilled once."""
    start = min(min(shared_start(text, texts[0]), len(text) - 1) for text in texts)
    cache, totals = HybridCache(), []
    model.model(torch.tensor([texts[0][: start - 1]], device=model.device), cache=cache)
    for text in texts:
        ending = torch.tensor(text[start - 1 :], device=model.device)
        hidden = finite(model.model(ending[None, :-1], cache=copy.deepcopy(cache)).last_hidden_state[0])
        predicted = torch.cat([*Logits.of(model, hidden, model.config.vocab_size).log_probabilities()])
        totals.append(float(predicted.gather(1, ending[1:, None]).sum()))
    return totals


def _answered(
    question: OwnQuestion, replies: Sequence[str], chat: ChatFormat, tokenizer: PreTrainedTokenizerBase
) -> list[list[int]]:
    """The chat with each reply, up to the token that ends its turn. Without that, "7" would always beat "70"."""
    history = [message | {"train": False} for message in question.chat]
    chats = (chat.render([*history, {"role": "assistant", "content": each}], question.tools)[-1] for each in replies)
    texts = [each.text[: each.replies[-1].stop] for each in chats]
    return tokenizer(texts, add_special_tokens=False, verbose=False).input_ids


def _default_match(questions: Sequence[OwnQuestion]) -> str:
    if all(each.choices for each in questions):
        return "choice"
    # Nearly any sentence contains "a" or "I".
    letters = all(len(answer) == 1 and "a" <= answer.lower() <= "z" for each in questions for answer in each.answers)
    return "exact" if letters else "contains"
