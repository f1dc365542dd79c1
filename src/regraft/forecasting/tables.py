"""A forecast's two tables, as text."""

import textwrap
from collections.abc import Callable, Mapping, Sequence

from regraft.checkpoint.sizes import format_size
from regraft.forecasting.deployment import Deployment
from regraft.forecasting.figures import CLEAR_GAIN, RIVALS, TITLES, BreakEven, Capacity, Contender
from regraft.forecasting.server import Load
from regraft.terminal import format_table

_NO_FIGURE = "–"


def load_table(
    loads: Mapping[Contender, Load], break_even: Mapping[Contender, BreakEven], deployment: Deployment
) -> str:
    def row(label: str, cell: Callable[[Load], str]) -> list[str]:
        return [label, *(cell(loads[name]) if loads[name].requests else _NO_FIGURE for name in TITLES)]

    def smaller(each: BreakEven) -> str:
        return _lengths(each.smaller_from, None, deployment)

    def faster(each: BreakEven) -> str:
        return _lengths(each.faster_from, each.faster_until, deployment)

    rows = [
        ["Under a full load", *TITLES.values()],
        ["  KV cache of a request", *(format_size(loads[name].request_bytes) for name in TITLES)],
        ["  Requests admitted", *(f"{loads[name].requests:,}" for name in TITLES)],
        row("  Reply tokens a second", lambda load: _rate(load.tokens_per_second)),
        row("    over the teacher", lambda load: _gain(load, loads["teacher"])),
        row("    if there were no prefill", lambda load: _rate(load.decode_tokens_per_second)),
        row("    for each request", lambda load: _rate(load.tokens_per_second / load.running)),
        ["Lengths at which the hybrid"],
        ["  takes less memory", *(smaller(break_even[name]) for name in RIVALS)],
        [f"  is {CLEAR_GAIN - 1:.0%} faster or more", *(faster(break_even[name]) for name in RIVALS)],
    ]
    return format_table(rows, right=range(1, 1 + len(TITLES)))


def by_length_table(capacities: Sequence[Capacity], deployment: Deployment) -> str:
    rivals = [TITLES[name].removesuffix(" cache") for name in RIVALS]
    rows = [["tokens", "its cache", "requests: teacher", *rivals[1:], "hybrid", "its speed over: teacher", *rivals[1:]]]
    for each in capacities:
        requests = [f"{each.loads[name].requests:,}" for name in TITLES]
        gains = [_gain(each.loads["hybrid"], each.loads[name]) for name in RIVALS]
        rows.append([f"{each.context:,}", f"{each.cache_bytes / each.teacher_cache_bytes:.0%}", *requests, *gains])
    table = textwrap.indent(format_table(rows, right=range(len(rows[0]))), "  ")
    return f"The same hybrid at other lengths, of which {round(deployment.mean_reply):,} tokens are the reply\n{table}"


def _lengths(first: int | None, last: int | None, deployment: Deployment) -> str:
    if first is None:
        return "none"
    if first == deployment.shortest_possible:
        return "any" if last is None else f"to {last:,}"
    return f"from {first:,}" if last is None else f"{first:,}–{last:,}"


def _gain(ours: Load, theirs: Load) -> str:
    if not (ours.requests and theirs.requests):
        return _NO_FIGURE
    return f"{ours.tokens_per_second / theirs.tokens_per_second:.2f}×"


def _rate(rate: float) -> str:
    """Three digits are more than a calculation can promise."""
    return f"{float(f'{rate:.3g}'):,g}"
