"""Putting a task's questions to a model."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from regraft.data.chat import ChatFormat, shared_start
from regraft.data.documents import after_trace, split_trace
from regraft.evaluation.answering import reply_to
from regraft.evaluation.scoring import finite, score_spans
from regraft.evaluation.tasks import ChoiceTask, Question, Task
from regraft.evaluation.tasks.choices import ChoiceQuestion
from regraft.execution.head import Logits
from regraft.execution.ranks import share
from regraft.model import RegraftForCausalLM
from regraft.model.cache import HybridCache
from regraft.terminal import progress, say

_QUESTIONS_AT_ONCE = 64


@dataclass(frozen=True)
class Marks:
    correct: list[bool]
    longest_text: int  # in tokens, of a prompt with its reply
    # For multiple choice, the mean of -log p(right choice | one of the choices). It moves smoothly, so it can rank
    # models that a few hundred right and wrong answers cannot.
    loss: float | None = None
    replies: Sequence[str] = ()
    ended: Sequence[bool] = ()  # whether each written reply stopped by itself, within its budget of tokens


def ask(task: Task | ChoiceTask, model: RegraftForCausalLM, tokenizer: PreTrainedTokenizerBase) -> Marks:
    if isinstance(task, ChoiceTask):
        return _continue(task, model, tokenizer)
    return _choose(task, model, tokenizer) if task.match == "choice" else _write(task, model, tokenizer)


def _write(task: Task, model: RegraftForCausalLM, tokenizer: PreTrainedTokenizerBase) -> Marks:
    chat = ChatFormat(tokenizer)
    replies = reply_to(model, tokenizer, [each.prompt(chat) for each in task.questions], task.reply_tokens, task.name)
    unfinished = [reply.text for reply in replies if not reply.ended]
    if thinking := sum(split_trace(text) is not None and not after_trace(text) for text in unfinished):
        say(f"{task.name}: {thinking:,} replies ran out of tokens while reasoning. Raise --answer-tokens.")
    texts, longest = [reply.text for reply in replies], max(reply.text_length for reply in replies)
    return Marks(_marked(task, texts), longest, replies=texts, ended=[reply.ended for reply in replies])


def _choose(task: Task, model: RegraftForCausalLM, tokenizer: PreTrainedTokenizerBase) -> Marks:
    """Pick the choice with the highest total log-probability.

    The prompt lists the choices, so a long one costs little after its first tokens.
    """
    chat = ChatFormat(tokenizer)

    def choose(question: Question) -> tuple[str, int]:
        texts = question.with_each_choice(chat, tokenizer)
        totals = score_endings(model, texts)
        return question.choices[totals.index(max(totals))], max(map(len, texts))

    replies, longest = [], 0
    with progress(task.name, len(task.questions), "questions") as shown:
        for reply, length in share(task.questions, choose):
            replies.append(reply)
            longest = max(longest, length)
            shown.advance()
    return Marks(_marked(task, replies), longest, replies=replies)


def _marked(task: Task, replies: Sequence[str]) -> list[bool]:
    return [bool(each.marker and each.marker(reply)) for each, reply in zip(task.questions, replies, strict=True)]


def _continue(task: ChoiceTask, model: RegraftForCausalLM, tokenizer: PreTrainedTokenizerBase) -> Marks:
    """Compare choices by log-probability per character, so that a long one is at no disadvantage."""
    correct, loss, longest = [], 0.0, 0
    limit = model.config.max_position_embeddings
    starts = range(0, len(task.questions), _QUESTIONS_AT_ONCE)
    groups = [task.questions[start : start + _QUESTIONS_AT_ONCE] for start in starts]

    def score(group: Sequence[ChoiceQuestion]) -> tuple[Sequence[torch.Tensor], int]:
        spans = [span for question in group for span in task.spans(question, tokenizer, limit)]
        totals = score_spans(model, spans)[0].split([len(question.choices) for question in group])
        return totals, max(len(tokens) for tokens, _ in spans)

    with progress(task.name, len(task.questions), "questions") as shown:
        for group, (scores, length) in zip(groups, share(groups, score), strict=True):
            longest = max(longest, length)
            for question, totals in zip(group, scores, strict=True):
                lengths = torch.tensor([max(len(choice), 1) for choice in question.choices])
                correct.append(int((totals / lengths).argmax()) == question.right)
                loss -= float(totals.log_softmax(0)[question.right])
            shown.advance(len(group))
    return Marks(correct, longest, loss / len(correct))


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
