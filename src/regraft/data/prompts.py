"""The user's own prompts, for the teacher to answer. Its reasoning teaches a hybrid far more than plain text does."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, zip_longest

from pydantic import BaseModel, Field

from regraft.data.chat import ChatFormat
from regraft.data.corpus import Corpus, is_held_out, moved_keys
from regraft.data.documents import BadRow, Document
from regraft.data.feed import spread_order
from regraft.data.sources import Sources, as_sources
from regraft.data.tally import by_reason

SHORTEST_REPLY = 64  # tokens


class PromptPlan(BaseModel):
    """What the teacher will do with a source's rows that have no reply."""

    answered: int = 0
    unanswered: Counter[str] = Field(default_factory=Counter)
    """The number of prompts, by reason."""

    def __str__(self) -> str:
        return (
            f"  prompts that the teacher answers, as far as its budget goes: {self.answered:,}\n"
            f"  prompts that it does not answer: {by_reason(self.unanswered)}"
        )


def unanswered_prompts(sources: Sources, count: int, seed: int) -> list[Document]:
    """Up to `count` different prompts, from all over the training split of each source of prompts in turn."""
    corpora = [source.open() for source in as_sources(sources)]
    moved = moved_keys(corpora)

    def documents(corpus: Corpus) -> Iterator[Document]:
        blocks = corpus.blocks("train", moved, stride=1)
        first, stride = spread_order(blocks.size, f"prompts {seed}")
        return chain.from_iterable(blocks.read((first + step * stride) % blocks.size) for step in range(blocks.size))

    in_turn = chain.from_iterable(zip_longest(*(documents(each) for each in corpora if each.holds_prompts)))
    return list({each.key: each for each in islice(filter(None, in_turn), count) if each.is_prompt}.values())


def prompt_tokens(document: Document, chat: ChatFormat, limit: int) -> list[int]:
    """Render a prompt for a model that reads up to `limit` tokens. Raise `BadRow` if the model cannot answer it."""
    tokens = chat.prompt(document.messages, document.tools, document.template_options)
    if len(tokens) + min(SHORTEST_REPLY, limit // 2) > limit:
        raise BadRow(f"it leaves no room for a reply within the model's limit of {limit:,} tokens")
    return tokens


def plan_prompts(corpus: Corpus, moved: set[int], chat: ChatFormat, limit: int) -> PromptPlan | None:
    """Sort the prompts among a source's checked rows by what will happen to them. Return None if there are none."""
    prompts = [document for document in corpus.checked if document.is_prompt]
    if not prompts:
        return None
    if not corpus.holds_prompts:
        return PromptPlan(unanswered=Counter({"most of the source is not prompts": len(prompts)}))

    plan, seen, usable_roles = PromptPlan(), set[int](), set[tuple[str, ...]]()
    for document in prompts:
        # Rendering every prompt would take minutes. A short one fares as the last with the same roles did.
        roles = tuple(message["role"] for message in document.messages)
        is_short = len(json.dumps([document.messages, document.tools], default=str)) < limit // 2
        try:
            if is_held_out(document.key, moved):
                raise BadRow("it is held out")
            if document.key in seen:
                raise BadRow("it is a copy of another")
            if not (is_short and roles in usable_roles):
                prompt_tokens(document, chat, limit)
        except BadRow as error:
            plan.unanswered[str(error)] += 1
        else:
            plan.answered += 1
            seen.add(document.key)
            usable_roles.add(roles)
    return plan
