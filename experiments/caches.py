"""Answers kept against the bytes of the KV cache: one search's hybrids of several sizes, and caches of every token.

Each model reads the same held-out chats once, with the right replies in them. A reply is the same as the teacher's if
both models have the same likeliest token at every step of it, and is right if that token is always the right one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import islice
from unittest.mock import patch

import torch
from matplotlib.axes import Axes
from torch import Tensor

from experiments.display import print_table, save_plot
from experiments.lab import Figures, Lab
from experiments.table import ranking, table_text
from regraft.data.calibration import CalibrationText
from regraft.data.task_texts import task_texts
from regraft.evaluation.estimates import proportion
from regraft.execution.activations import Activations
from regraft.execution.head import Logits, compare_logits
from regraft.mixers.attention.layer import Attention
from regraft.model import RegraftForCausalLM
from regraft.perf.goal import Goal
from regraft.report import canvas
from regraft.selection.config import SearchConfig
from regraft.selection.context import SearchContext
from regraft.selection.methods.cache_estimates import cache_table
from regraft.selection.problem import SearchProblem
from regraft.selection.scorer import calibration_row
from regraft.surgery.blueprint import Blueprint
from regraft.training.cache_fit import even_rotation

PARTS = ("sizes", "table")
SHARES = (1 / 8, 1 / 16, 1 / 4, 1 / 2)
TABLE_ROWS = 60
_TEXTS, _QUESTION_TOKENS = 4, 1800
_GROUP = 32  # channels that share a 16-bit scale, in llama.cpp's q4_0 and q8_0
_COLUMNS = ("bytes", "questions", "same", "right", "answers_kl", "text_kl")


class Hybrids:
    """The default search of the teacher, which gives a hybrid of any size."""

    def __init__(self, lab: Lab) -> None:
        config = SearchConfig(method="heads").scaled(lab.scale)
        self._problem = SearchProblem(lab.source, lab.source, Goal(cache=0.5), config)
        self._context = SearchContext(lab.loader, self._problem, lab.tokenizer, (), (), 0, lab.journal.within("search"))
        self.length = self._problem.context

    @cached_property
    def _table(self):
        return cache_table(self._context, self._problem.menu)

    def keeping(self, share: float) -> Blueprint:
        return self._context.student(self._problem.keeping(share).solutions(self._table)[0])

    def share_of(self, hybrid: Blueprint) -> float:
        return self._problem.cost.cache_ratio(hybrid.architecture)


class Chats:
    """Compares models with the teacher on some chats."""

    def __init__(self, lab: Lab, texts: Sequence[CalibrationText]) -> None:
        self._teacher, self._texts = lab.teacher, texts

    @classmethod
    def held_out(cls, lab: Lab, length: int) -> "Chats":
        """The search has read the first texts of its own seed, and none of this one's."""
        texts = task_texts(lab.tokenizer, length, "held_out", "sizes", question_tokens=_QUESTION_TOKENS)
        return cls(lab, list(islice(texts, _TEXTS)))

    @cached_property
    def _theirs(self) -> list[Tensor]:
        return [self._head_inputs(self._teacher, text) for text in self._texts]

    @torch.no_grad()
    def measure(self, model: RegraftForCausalLM, changed: Callable = lambda text: ExitStack()) -> Figures:
        """`changed` gives a context in which `model` reads a text."""
        same, right, teacher_right, on_text, on_answers = [], [], [], [], []
        for text, reference in zip(self._texts, self._theirs, strict=True):
            with changed(text):
                hidden = self._head_inputs(model, text)
            vocabulary, answers = model.architecture.vocab_size, len(text.answers)
            ours, theirs = Logits.of(model, hidden, vocabulary), Logits.of(self._teacher, reference, vocabulary)
            kl = compare_logits(ours, theirs)["kl"]
            on_text.append(kl[:-answers])
            on_answers.append(kl[-answers:])

            sizes = [len(turn.reply) for turn in text.turns]
            likeliest = [each[slice(-answers, None)].argmax(-1).cpu().split(sizes) for each in (ours, theirs)]
            for turn, reply, teachers in zip(text.turns, *likeliest, strict=True):
                wanted = text.tokens[turn.reply.start : turn.reply.stop]
                same.append(torch.equal(reply, teachers))
                right.append(reply.tolist() == wanted)
                teacher_right.append(teachers.tolist() == wanted)
        return {
            "questions": len(same),
            "same": proportion(sum(same), len(same)).to_json(),
            "right": sum(right),
            "teacher_right": sum(teacher_right),
            "text_kl": float(torch.cat(on_text).mean()),
            "answers_kl": float(torch.cat(on_answers).mean()),
        }

    @staticmethod
    def _head_inputs(model: RegraftForCausalLM, text: CalibrationText) -> Tensor:
        """Return the head's inputs at the end of the text, and then at its answers."""
        row = calibration_row(text).to(model.device)
        last = Activations.embedded(model, [row.input_ids], [row.span()]).through(model.blocks)
        return model.model.head_input(last.hidden[0][0, torch.cat([row.text, row.answers])])


def rounded_in_groups(x: Tensor, bits: int) -> Tensor:
    """Round keys or values as llama.cpp's q4_0 and q8_0 do, after a Hadamard rotation."""
    rotation = even_rotation(x.shape[-1]).to(x.device, torch.float32)
    groups = (x.float() @ rotation).unflatten(-1, (-1, min(_GROUP, x.shape[-1])))
    largest = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    scale = (largest / -8 if bits == 4 else largest.abs() / 127).half().float()
    codes = (groups / scale).nan_to_num(0).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return ((codes * scale).flatten(-2) @ rotation.T).to(x.dtype)


@contextmanager
def every_token_in(bits: int, text: CalibrationText) -> Iterator[None]:
    exact = Attention.position

    def position(*arguments):
        q, k, v = exact(*arguments)
        return q, rounded_in_groups(k, bits), rounded_in_groups(v, bits)

    with patch.object(Attention, "position", position):
        yield


def measure_hybrid(lab: Lab, hybrids: Hybrids, chats: Chats, share: float) -> Figures:
    hybrid = hybrids.keeping(share)
    return chats.measure(lab.loader.model(hybrid)) | {"bytes": hybrids.share_of(hybrid)}


def measure_flag(lab: Lab, chats: Chats, bits: int) -> Figures:
    return chats.measure(lab.teacher, partial(every_token_in, bits)) | {"bytes": (bits + 16 / _GROUP) / 16}


def draw(hybrids: Sequence[Figures], flags: Mapping[int, Figures], axes: Axes) -> None:
    def points(rows: Sequence[Figures], style: str, colour: str, label: str) -> None:
        shares, same = [row["bytes"] for row in rows], [row["same"] for row in rows]
        axes.vlines(shares, [each["low"] for each in same], [each["high"] for each in same], color=colour, linewidth=1)
        axes.plot(shares, [each["value"] for each in same], style, color=colour, markersize=6, label=label)

    points(hybrids, "o-", canvas.HYBRID, "The compressed cache")
    points([flags[4]], "s", canvas.BASELINE, "Every token in 4 bits")
    points([flags[8]], "D", canvas.INK, "Every token in 8 bits")
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted(SHARES), [f"1/{1 / share:g}" for share in sorted(SHARES)])
    axes.set(xlabel="Bytes, over the teacher's KV cache", ylabel="Replies that are the teacher's", ylim=(None, 1))
    axes.yaxis.set_major_formatter("{x:.0%}")


def sizes(lab: Lab, hybrids: Hybrids) -> None:
    chats = Chats.held_out(lab, hybrids.length)
    found = {each: lab.once(f"share {each}", partial(measure_hybrid, lab, hybrids, chats, each)) for each in SHARES}
    flags = {bits: lab.once(f"bits {bits}", partial(measure_flag, lab, chats, bits)) for bits in (4, 8)}
    rows = {f"`--cache {share:g}`": found[share] for share in sorted(found)}
    rows |= {f"Every token in {bits} bits": figures for bits, figures in flags.items()}
    print_table("Sizes", rows | {"The teacher": {"right": flags[8]["teacher_right"]}}, *_COLUMNS)
    plot = partial(draw, [found[share] for share in sorted(found)], flags)
    save_plot(lab.plots / "caches.svg", "Replies kept against the bytes of the KV cache", plot, 6.4)


def table(lab: Lab, hybrids: Hybrids) -> None:
    text = table_text(lab.tokenizer, hybrids.length, "held_out", "rules", TABLE_ROWS, _QUESTION_TOKENS)
    chats, hybrid = Chats(lab, [text]), hybrids.keeping(SHARES[0])
    model = lab.loader.model(hybrid)
    measures = {
        f"`--cache {SHARES[0]:g}`": partial(measure_hybrid, lab, hybrids, chats, SHARES[0]),
        "Its tokens, unrounded: the best of each block": partial(chats.measure, model, partial(ranking, True)),
        "As many, unrounded: the best of each age": partial(chats.measure, model, partial(ranking, False)),
        "Every token in 4 bits": partial(measure_flag, lab, chats, 4),
    }
    rows = {name: lab.once(f"table {name}", measure) for name, measure in measures.items()}
    teacher = {"right": rows["Every token in 4 bits"]["teacher_right"]}
    print_table("A dense table", rows | {"The teacher": teacher}, *_COLUMNS[:-1])


def main(lab: Lab) -> None:
    hybrids = Hybrids(lab)
    if lab.wants("sizes"):
        sizes(lab, hybrids)
    if lab.wants("table"):
        table(lab, hybrids)


if __name__ == "__main__":
    main(Lab(__doc__, parts=PARTS))
