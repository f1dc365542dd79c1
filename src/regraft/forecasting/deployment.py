"""How a model is served: its requests, its weights and its GPUs, from the flags as people type them."""

import re
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel

from regraft.errors import UserError, suggest
from regraft.perf.devices import parse_memory

# The bits of a weight, with its share of the scales. AWQ and GPTQ keep 20 bits for each group of 128.
WEIGHT_BITS = {"bf16": 16, "fp8": 8, "int8": 8, "int4": 4 + 20 / 128, "mxfp4": 4 + 8 / 32, "nvfp4": 4 + 8 / 16}
_WEIGHT_SPELLINGS = {
    "bf16": ("16", "bfloat16", "fp16", "float16"),
    "int8": ("8", "w8a8"),
    "int4": ("4", "awq", "gptq", "w4a16"),
}
_USUAL_REPLY = 500
_SHARES_TOLERANCE = 0.021  # so that thirds may be written as 33%

_TOKENS = r"(?:\d{1,3}(?:[,_]\d{3})+|\d{1,9}(?:\.\d+)?\s*[km]|\d{1,9})"
_PERCENTAGE = r"\d{1,3}(?:\.\d+)?\s*%"
_SHARE = rf"(?:{_PERCENTAGE}|0?\.\d+(?![\d\s]*[km]))"
# One kind of request, with its share before or after it. A comma may also stand inside a number.
_KIND = re.compile(
    rf"\s*(?:(?P<before>{_SHARE})\s*(?::|=|of)?\s*)?"
    rf"(?P<prompt>{_TOKENS})(?:\s*\+\s*(?P<reply>{_TOKENS}))?"
    rf"(?(before)|(?:\s*[:=\s]\s*(?P<after>{_SHARE}))?)\s*(?:[,;]\s*|$)"
)


class Lengths(BaseModel, frozen=True):
    """One kind of request, in tokens."""

    prompt: int
    reply: int
    share: float = 1.0
    """Of all the requests."""

    @classmethod
    def of_whole(cls, tokens: int) -> Self:
        """Return a request of `tokens` in all, which ends in a reply of the usual length."""
        reply = max(min(_USUAL_REPLY, tokens // 4), 1)
        return cls(prompt=tokens - reply, reply=reply)

    @property
    def tokens(self) -> int:
        return self.prompt + self.reply


class Deployment(BaseModel, frozen=True):
    lengths: tuple[Lengths, ...] = ()
    prefix_tokens: int = 0
    """The start that all prompts have in common."""
    prefix_share: float = 0.0
    """The same, if it was given as a share of each prompt."""
    weights: str | None = None
    """A key of `WEIGHT_BITS`, or None for the weights as they are stored."""
    gpus: int = 1
    kv_memory: int | None = None
    """The bytes of KV cache on each GPU, if the user knows them."""

    @classmethod
    def of(
        cls,
        lengths: str | int | Sequence[str | int] | None = None,
        shared_prefix: str | int | None = None,
        weights: str | int | None = None,
        gpus: int | None = None,
        kv_memory: str | int | None = None,
    ) -> Self:
        """Parse the flags. None is one that was not given."""
        if gpus is not None and (not isinstance(gpus, int) or gpus < 1):
            raise UserError(f"--gpus should be a whole number from 1 up, not {gpus}.")
        given = [lengths] if isinstance(lengths, str | int) else lengths or ()
        tokens, share = (0, 0.0) if shared_prefix is None else _parse_prefix(str(shared_prefix))
        return cls(
            lengths=_parse_lengths([str(each) for each in given]),
            prefix_tokens=tokens,
            prefix_share=share,
            weights=None if weights is None else _parse_weights(str(weights)),
            gpus=gpus or 1,
            kv_memory=None if kv_memory is None else parse_memory("--kv-memory", str(kv_memory)),
        )

    def __str__(self) -> str:
        kinds = [f"{kind.prompt:,} + {kind.reply:,}" for kind in self.lengths]
        if len(kinds) > 1:
            kinds = [f"{100 * kind.share:.3g}% of {text}" for kind, text in zip(self.lengths, kinds, strict=True)]
        text = f"{', '.join(kinds)} tokens of prompt + reply"
        if self.prefix_tokens:
            return f"{text}; the first {self.prefix_tokens:,} are shared"
        return f"{text}; {self.prefix_share:.0%} of each prompt is shared" if self.prefix_share else text

    def settled(self, context: int, limit: int) -> Self:
        """Return this with requests of `context` tokens if it has none. Refuses any that the model cannot take."""
        lengths = self.lengths or (Lengths.of_whole(context),)
        if (longest := max(kind.tokens for kind in lengths)) > limit:
            raise UserError(f"--lengths has requests of {longest:,} tokens, past the model's limit of {limit:,}.")
        if self.prefix_tokens > (shortest := min(kind.prompt for kind in lengths)):
            raise UserError(
                f"A --shared-prefix of {self.prefix_tokens:,} tokens is longer than the prompts of {shortest:,}. "
                "It is part of each prompt, so count it in --lengths too."
            )
        return self.model_copy(update={"lengths": lengths})

    def prefix_of(self, kind: Lengths) -> int:
        """Return the tokens that such a request finds in the prefix cache. Its prompt's last is always computed."""
        return min(self.prefix_tokens or round(self.prefix_share * kind.prompt), kind.prompt - 1)

    @property
    def longest(self) -> int:
        return max(kind.tokens for kind in self.lengths)

    @property
    def mean_reply(self) -> float:
        return sum(kind.share * kind.reply for kind in self.lengths)

    @property
    def shortest_possible(self) -> int:
        """The fewest tokens that `resized` takes."""
        return self.prefix_tokens + round(self.mean_reply) + 1

    def resized(self, tokens: int) -> Self:
        """Return this with one kind of request, of `tokens` in all. The prefix and the mean reply stay."""
        reply = round(self.mean_reply)
        return self.model_copy(update={"lengths": (Lengths(prompt=tokens - reply, reply=reply),)})


def _parse_lengths(texts: Sequence[str]) -> tuple[Lengths, ...]:
    matches = [match for text in texts for match in _kinds_in(text)]
    shares = _filled([match["before"] or match["after"] for match in matches])
    kinds: dict[Lengths, float] = {}
    for match, share in zip(matches, shares, strict=True):
        first = _tokens(match["prompt"])
        kind = Lengths(prompt=first, reply=_tokens(match["reply"])) if match["reply"] else Lengths.of_whole(first)
        if kind.prompt < 1 or kind.reply < 1:
            raise UserError(f"--lengths has '{match[0].strip(' ,;')}'. A prompt and a reply each need a token.")
        kinds[kind] = kinds.get(kind, 0) + share
    return tuple(kind.model_copy(update={"share": share}) for kind, share in kinds.items() if share)


def _kinds_in(text: str) -> list[re.Match[str]]:
    matches, start = list[re.Match[str]](), 0
    while not matches or start < len(text):
        match = _KIND.match(text.lower(), start)
        if match is None:
            raise UserError(
                f"--lengths '{text}' cannot be read. Give tokens as PROMPT+REPLY, such as 8k+500, "
                "and a mix with its shares, such as 2k+300:70%,32k+1k:30%."
            )
        matches.append(match)
        start = match.end()
    return matches


def _filled(stated: Sequence[str | None]) -> list[float]:
    """Return shares that add up to 1. The kinds that state none divide the rest evenly."""
    total, unstated = sum(_share(text) for text in stated if text), stated.count(None)
    if unstated and total > 1 - 1e-6:
        raise UserError(f"The shares in --lengths add up to {total:.0%}, which leaves none for the other lengths.")
    if stated and not unstated and abs(total - 1) > _SHARES_TOLERANCE:
        raise UserError(f"The shares in --lengths add up to {total:.0%}, and should add up to 100%.")
    shares = [_share(text) if text else (1 - total) / unstated for text in stated]
    return [share / sum(shares) for share in shares]


def _parse_prefix(given: str) -> tuple[int, float]:
    """Return the prefix in tokens and as a share, one of which is 0."""
    text = given.strip().lower()
    if re.fullmatch(_TOKENS, text):
        return _tokens(text), 0.0
    if re.fullmatch(_SHARE, text) and _share(text) <= 1:
        return 0, _share(text)
    raise UserError(f"--shared-prefix '{given}' should be tokens, such as 4k, or a share of each prompt, such as 50%.")


def _parse_weights(given: str) -> str:
    typed = re.sub(r"[\s_-]|bits?$", "", given.strip().lower())
    for name in WEIGHT_BITS:
        if typed == name or typed in _WEIGHT_SPELLINGS.get(name, ()):
            return name
    raise UserError(f"--weights '{given}' is not a known format. {suggest(given, WEIGHT_BITS)}")


def _tokens(text: str) -> int:
    """Parse a match of `_TOKENS`. 8k is 8,000."""
    unit = {"k": 10**3, "m": 10**6}.get(text[-1], 1)
    return round(float(re.sub(r"[,_km\s]", "", text)) * unit)


def _share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)
