"""The report as a command prints it."""

import textwrap
from collections.abc import Iterator

from regraft.checkpoint.sizes import format_size
from regraft.report.headlines import decoding
from regraft.report.layers import Layout
from regraft.report.readings import TESTS_NOTHING, Figures, Reading, duration, fits_windows, nats
from regraft.report.record import Report, hits
from regraft.report.replies import long_replies
from regraft.report.verdict import verdict
from regraft.terminal import printable

Row = tuple[str, str]

_WIDTH = 100
_LONGEST_MAP = 16  # in lines; a longer one would push the verdict off the screen


def summarise(report: Report) -> str:
    lead, quality = verdict(report, report.out, report.teacher), report.quality
    opening = [lead.headline, *textwrap.wrap(f"{lead.evidence} {lead.reading}".strip(), _WIDTH)]
    opening += [f"To settle it: {lead.command}"] * bool(lead.command)
    rows = [*_gains(report), *_long_suite(quality), *_likelihood(quality), *_recall(quality), _cost(report)]
    is_short = len(report.layer_map.splitlines()) <= _LONGEST_MAP
    parts = [
        "\n".join(opening),
        "\n".join(f"{name:<22}{value}" for name, value in rows),
        report.layer_map if is_short else Layout(report.layers).sentence,
        *_exchange(quality),
        *dict.fromkeys(report.notes),
        *[f"Another point of the frontier, with no new search: {report.reuse_command}"] * bool(report.reuse_command),
    ]
    return printable("\n\n".join(filter(None, parts)))


def _gains(report: Report) -> Iterator[Row]:
    speed, cache = decoding(report), report.cache[-1]
    yield speed.name, f"{speed.value} {speed.detail}"
    sizes = f"{format_size(cache.teacher_bytes)} → {format_size(cache.bytes)} a sequence"
    yield "Cache saved", f"{1 - report.cache_ratio:.0%} at {cache.context:,} tokens ({sizes})"


def _long_suite(quality: Figures) -> Iterator[Row]:
    """The verdict has the longest length's score."""

    def kls(texts: dict[str, Figures]) -> str:
        found = (f"{kind} {nats(text['kl']['value']) if text['tokens'] else 'none'}" for kind, text in texts.items())
        return f"{', '.join(found)}, at {longest['length']:,} tokens{_caveat(longest)}"

    if "long_suite" not in quality:
        return
    *shorter, longest = quality["long_suite"]["by_length"]
    for tally in reversed(shorter):
        kept = Reading.of(tally["kept"]) if tally["kept"] else "the teacher finds too few answers"
        changes = f"{tally['lost']} lost, {tally['gained']} gained, on {tally['questions']:,} questions"
        yield f"Score kept at {tally['length']:,}", f"{kept}; {changes}{_caveat(tally)}"
    if texts := longest["texts"]:
        yield "KL on real text", kls(texts)
        yield "KL on its key tokens", kls({kind: text["key_tokens"] for kind, text in texts.items()})


def _likelihood(quality: Figures) -> Iterator[Row]:
    if long := quality.get("long_context"):
        yield "KL on long text", f"{nats(long['kl']['value'])}, in texts of {long['end'] + 1:,} tokens{_caveat(long)}"
    if text := quality.get("likelihood"):
        sample = f"on {text['tokens']:,} held-out tokens, in texts of up to {text['end'] + 1:,}"
        yield "KL from the teacher", f"{nats(text['kl']['value'])} nats a token, {sample}{_caveat(text)}"
        yield "Same top token", f"{text['agreement']['value']:.1%}{_caveat(text)}"


def _recall(quality: Figures) -> Iterator[Row]:
    for kind, figures in quality.get("recall", {}).items():
        for number, tally in enumerate(figures["by_length"]):
            ours, theirs = (hits(tally, key) for key in ("recall", "teacher_recall"))
            found = f"{ours} of {tally['trials']} at {tally['length']:,} tokens (teacher {theirs}){_caveat(tally)}"
            yield "" if number else f"Recall, {kind.replace('_', ' ')}", found


def _cost(report: Report) -> Row:
    tokens = f"{report.trained_tokens:,} tokens trained on, {report.generated_tokens:,} generated"
    return "Cost", f"{tokens}, {duration(report.seconds)}{', earlier runs included' * bool(report.earlier_steps)}"


def _exchange(quality: Figures) -> Iterator[str]:
    """A lost answer if there is one, and otherwise a reply to a short prompt."""
    selection = long_replies(quality)
    if selection and (first := selection.exchanges[0]).outcome == "lost":
        yield (
            f"A lost answer, at {first.length:,} tokens:\n> {first.question}\nAnswer:  {', '.join(first.answers)}\n"
            f"Teacher: {first.teacher.text}\nHybrid:  {first.hybrid.text}"
        )
    elif replies := quality.get("generation", {}).get("replies"):
        prompt, ours, theirs = (replies[0][key] for key in ("prompt", "reply", "teacher_reply"))
        yield f"A short prompt{_caveat(quality['generation'])}:\n> {prompt}\nTeacher: {theirs}\nHybrid:  {ours}"


def _caveat(figures: Figures) -> str:
    return f" [{TESTS_NOTHING}]" if fits_windows(figures) else ""
