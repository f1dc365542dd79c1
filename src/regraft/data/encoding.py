"""Documents to tokens and targets, cut to the length of a row.

A loss on every token cuts a long document anywhere, as language models are trained. A loss on replies alone must not:
a reply that is scored without its prompt teaches the model to answer from nothing.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Literal, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from regraft.data.batches import IGNORED, Piece
from regraft.data.chat import ChatFormat, Rendered, encode, opening_tokens
from regraft.data.documents import BadRow, Document, Message, SkippedRow, is_learnt, message_size
from regraft.data.tally import Tally

LossOn = Literal["all", "replies"]

# Twice what a token of prose has, so that a document that fits in a row is one section.
_CHARACTERS_A_TOKEN = 8
_SMALLEST_SECTION = 4096
_SPACE = re.compile(r"\s")


class Section(NamedTuple):
    """Number `number` of a document's `of` equal sections. Each is tokenised only when it is read."""

    document: Document
    number: int = 0
    of: int = 1

    def within(self, text: str) -> range:
        """The section's characters. Its edges move to the next space, if one is near."""

        def edge(number: int) -> int:
            at = len(text) * number // self.of
            space = _SPACE.search(text, at, at + 64)
            return space.start() if at and space else at

        return range(edge(self.number), edge(self.number + 1))


class Encoder:
    """Encodes the documents of one source. What it shortens goes into `tally`; what it cannot use raises `BadRow`."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, length: int, loss_on: LossOn, whole_chats: bool, tally: Tally
    ) -> None:
        self.length, self.tally = length, tally
        self.section_size = max(_CHARACTERS_A_TOKEN * length, _SMALLEST_SECTION)
        self._tokenizer, self._chat = tokenizer, ChatFormat(tokenizer)
        self._replies_only, self._whole_chats = loss_on == "replies", whole_chats
        self._opening = opening_tokens(tokenizer)
        self._ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._a_row = f"a row of {length:,} tokens"

    def sections(self, document: Document) -> list[Section]:
        """Divide a document. A chat is first cut between turns, since rendering it is quadratic in their number."""
        if document.excerpt or self._whole_chats:
            return [Section(document)]
        if self._replies_only and document.learnt:
            return [Section(document)]
        if self._replies_only and document.messages:
            if not any(map(is_learnt, document.messages)):
                self.tally.skip(document.place, SkippedRow("it has no reply to score"))
            chats = self._shorter_chats(self._until_long_prompt(document))
            self._count_cuts(document, len(chats))
            return [Section(chat) for chat in chats]
        if document.size <= self.section_size:
            return [Section(document)]
        sections = []
        for each in self._shorter_chats(document) if document.messages else [document]:
            count = math.ceil(each.size / self.section_size)
            sections += [Section(each, number, count) for number in range(count)]
        return sections

    def pieces(self, section: Section) -> list[Piece]:
        """The section's pieces, without those that have nothing to score."""
        document = section.document
        if self._whole_chats:
            pieces = self._whole_chat(document)
        elif self._replies_only and document.messages:
            pieces = self._replies(document)
        elif self._replies_only and document.learnt:
            pieces = self._first_pieces(document, [self._text(section)])
        elif document.messages:
            pieces = list(chain.from_iterable(self._chat_texts(section)))
        else:
            pieces = self._text(section)[:1] if document.excerpt else self._text(section)
        return [piece for piece in pieces if piece.is_scored]

    def prompt(self, document: Document) -> list[int]:
        """What a model could go on from, in at most half a row: a chat up to a reply, or the start of a text."""
        room = self.length // 2
        if not document.messages:
            tokens = encode(self._tokenizer, document.text[: 16 * room])
            return (self._opening_for(tokens) + tokens[: (len(tokens) + 1) // 2])[:room]
        sizes = np.cumsum([message_size(message) for message in document.messages])
        for end in range(np.searchsorted(sizes, self.section_size, "right"), 0, -1):
            if document.messages[end - 1]["role"] in ("user", "tool"):
                tokens = self._chat.prompt(document.messages[:end], document.tools, document.template_options)
                if len(tokens) <= room:
                    return tokens
        raise SkippedRow(f"it has no prompt of up to {room:,} tokens for on-policy training")

    def bytes_per_token(self, sample: bytes) -> float:
        return len(sample) / max(len(encode(self._tokenizer, sample.decode(errors="ignore"))), 1)

    def _text(self, section: Section) -> list[Piece]:
        document, text = section.document, section.document.text
        learnt = document.learnt or [range(len(text))]
        tokens, labels = self._tokenise(Rendered(text, []), learnt, section.within(text))
        if not tokens:
            return []
        # A text that has been through a chat template already has its first and last tokens.
        has_ending = text[-256:].rstrip().endswith(self._tokenizer.eos_token or "\0")
        is_last = document.finished and section.number == section.of - 1
        opening, ending = self._opening_for(tokens), self._ending if is_last and not has_ending else []
        return self._cut(opening + tokens + ending, opening + labels + ending)

    def _chat_texts(self, section: Section) -> Iterator[list[Piece]]:
        """The pieces of each text that the template makes of a chat."""
        chat = section.document
        is_masked = any("train" in message for message in chat.messages)
        for each in self._chat.render(chat.messages, chat.tools, chat.finished, chat.template_options):
            learnt = each.replies if self._replies_only or is_masked else [range(each.repeated, len(each.text))]
            characters = section.within(each.text)
            tokens, labels = self._tokenise(each, learnt, characters)
            opening = self._opening if characters.start else []
            yield self._cut(opening + tokens, opening + labels)

    def _whole_chat(self, chat: Document) -> list[Piece]:
        if not chat.messages:
            return []
        if chat.size <= 2 * self.section_size:
            texts = list(self._chat_texts(Section(chat)))
            if all(len(pieces) == 1 for pieces in texts):
                return [pieces[0] for pieces in texts]
        raise SkippedRow(f"it has more than {self.length:,} tokens")

    def _replies(self, chat: Document) -> list[Piece]:
        """Fill each row with the system prompt and as many whole exchanges as fit after it."""
        texts, rows, rest = list[list[Piece]](), 0, chat.exchanges()
        while rest:
            count, more = self._fitting(chat, rest)
            texts, rows, rest = texts + more, rows + 1, rest[count:]
        pieces = self._first_pieces(chat, texts)
        self._count_cuts(chat, rows)
        return pieces

    def _fitting(self, chat: Document, exchanges: list[list[Message]]) -> tuple[int, list[list[Piece]]]:
        """How many of a chat's remaining `exchanges` go into the next row (at least one), and their texts."""

        def texts(count: int) -> list[list[Piece]]:
            finished = chat.finished or count < len(exchanges)
            return list(self._chat_texts(Section(chat.with_exchanges(exchanges[:count], finished))))

        whole = texts(len(exchanges))
        if len(exchanges) == 1 or not _overflows(whole):
            return len(exchanges), whole
        count = max(bisect_left(range(1, len(exchanges)), True, key=lambda count: _overflows(texts(count))), 1)
        return count, texts(count)

    def _first_pieces(self, document: Document, texts: list[list[Piece]]) -> list[Piece]:
        """Keep the first piece of each text, since only that one has the prompt."""
        firsts = [pieces[0] for pieces in texts if pieces]
        if _overflows(texts):
            if not any(piece.is_scored for piece in firsts):
                raise BadRow(f"its prompt leaves no room for a reply in {self._a_row}")
            self.tally.shorten(document.place, f"its replies are cut off at the end of {self._a_row}")
        return firsts

    def _count_cuts(self, chat: Document, rows: int) -> None:
        if rows > 1:
            self.tally.shorten(chat.place, f"it is cut between turns to fit in {self._a_row}")

    def _until_long_prompt(self, chat: Document) -> Document:
        """End a chat before a message that no row can hold. That is usually a document, which later turns ask about."""
        exchanges = chat.exchanges()
        if len(exchanges) == 1:
            return chat

        def tokens(message: Message) -> int:
            return len(encode(self._tokenizer, message["content"][: 2 * self.section_size]))

        room = self.length - sum(map(tokens, chat.system))
        for count, exchange in enumerate(exchanges):
            if any(tokens(message) >= room for message in exchange if message["role"] != "assistant"):
                if count:
                    self.tally.shorten(chat.place, f"it ends before a prompt that does not fit in {self._a_row}")
                return chat.with_exchanges(exchanges[: max(count, 1)], finished=True)
        return chat

    def _shorter_chats(self, chat: Document) -> list[Document]:
        """Cut a chat between exchanges into chats of about one section, each with the system prompt."""
        if chat.size <= self.section_size:
            return [chat]
        chats, group, size = [], list[list[Message]](), 0
        for exchange in chat.exchanges():
            if size > self.section_size // 2:
                chats.append(chat.with_exchanges(group, finished=True))
                group, size = [], 0
            group.append(exchange)
            size += sum(map(message_size, exchange))
        return [*chats, chat.with_exchanges(group, chat.finished)]

    def _opening_for(self, tokens: list[int]) -> list[int]:
        return [] if tokens[:1] == self._opening else self._opening

    def _tokenise(self, rendered: Rendered, learnt: Sequence[range], characters: range) -> tuple[list[int], list[int]]:
        """The tokens of some `characters`, and the same with `IGNORED` outside of what is `learnt`."""

        def with_offsets(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
            text = rendered.text[start:stop]
            encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            return np.array(encoded.input_ids, int), np.array(encoded.offset_mapping, int).reshape(-1, 2) + start

        tokens, offsets = with_offsets(characters.start, characters.stop)
        # In use a prompt is tokenised alone, so no token holds both its end and the start of the reply.
        starts = (reply.start for reply in rendered.replies)
        if cuts := [at for at in starts if ((offsets[:, 0] < at) & (at < offsets[:, 1])).any()]:
            encoded = [with_offsets(*ends) for ends in pairwise([characters.start, *cuts, characters.stop])]
            tokens, offsets = map(np.concatenate, zip(*encoded, strict=True))
        inside = np.zeros(len(tokens), dtype=bool)
        for span in learnt:
            # A tokenizer that trims its offsets gives a token of spaces no width.
            inside |= (np.maximum(offsets[:, 1], offsets[:, 0] + 1) > span.start) & (offsets[:, 0] < span.stop)
        return tokens.tolist(), np.where(inside, tokens, IGNORED).tolist()

    def _cut(self, tokens: list[int], labels: list[int]) -> list[Piece]:
        """Cut a text into rows. Each begins as a text does, since attention leans on the opening token."""
        targets = [*labels[1:], IGNORED]
        pieces = [Piece(tokens[: self.length], targets[: self.length])]
        step, unscored = self.length - len(self._opening), [IGNORED] * len(self._opening)
        for start in range(self.length, len(tokens), step):
            pieces.append(Piece(self._opening + tokens[start : start + step], unscored + targets[start : start + step]))
        return pieces


def _overflows(texts: list[list[Piece]]) -> bool:
    """Whether any text has something to score beyond its first row."""
    return any(piece.is_scored for pieces in texts for piece in pieces[1:])
