"""Problems that a model works out in writing. Its final answer is picked out and compared with the right one."""

import re
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from regraft.data.documents import Message, after_trace
from regraft.evaluation.tasks.questions import Question, Task

_REQUEST = "Work it out step by step, and put the final answer in \\boxed{}."
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?\d+(?:,\d{3})*(?:\.\d+)?(?:/\d+)?")
_FRACTION = re.compile(r"(-?)\\frac\{(-?\d+)\}\{(\d+)\}")
# Ways to write the same answer, brought to one in this order.
_SPELLINGS = (
    (r"\\[dt]frac", r"\\frac"),
    (r"\\left|\\right|(?<!\\)\\[!,;: ]|\\?[$%]|\^\s*\{?\\circ\}?|°", ""),
    (r"(?<=[\d}])\s*\\(?:text|mbox)\{[^{}]*\}(?:\^\d)?\s*$", ""),  # a unit
    (r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}", r"\1"),
    (r"\s+|\.\s*$", ""),
    (r"^[a-zA-Z]=", ""),
    (r"^\(([A-Z])\)$", r"\1"),
    (r"\\sqrt(\w)", r"\\sqrt{\1}"),
    (r"\\frac(\w)", r"\\frac{\1}"),
    (r"(\\frac\{[^{}]*\})(\w)", r"\1{\2}"),
    (r"([_^])\{(\w)\}", r"\1\2"),
)


class Problem(NamedTuple):
    question: str
    result: str
    working: str = ""


def problem_task(name: str, problems: Sequence[Problem], solved: Sequence[Problem], reply_tokens: int) -> Task:
    """Ask each problem after the `solved` ones, which stand as earlier turns."""
    examples: list[Message] = []
    for example in solved:
        working = f"{example.working}\nThe answer is \\boxed{{{example.result}}}."
        examples += [asked(example), {"role": "assistant", "content": working}]

    def question(row: int, problem: Problem) -> Question:
        messages, marker = [*examples, asked(problem)], partial(_solves, problem.result)
        return Question(row, name, problem.question, messages, answers=[problem.result], marker=marker)

    return Task(name, [question(*each) for each in enumerate(problems, 1)], reply_tokens, shots=len(solved))


def _solves(result: str, reply: str) -> bool:
    return same_answer(final_answer(reply), result)


def final_answer(reply: str) -> str:
    """After any reasoning trace: the last box, else the number after "####", else the last number."""
    reply = after_trace(reply)
    _, found, rest = reply.rpartition("\\boxed{")
    depth = 1
    for at, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:at]
    _, found, rest = reply.rpartition("####")
    numbers = _NUMBER.findall(rest)
    return numbers[0 if found else -1] if numbers else ""


def same_answer(given: str, right: str) -> bool:
    """Equal as numbers, or as LaTeX but for spelling. No algebra is done, so 1 + x is not x + 1."""
    return bool(given) and _canonical(given) == _canonical(right)


def _canonical(text: str) -> Fraction | str:
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    number = _FRACTION.sub(r"\1\2/\3", text.replace("{,}", ","))
    if re.fullmatch(r"-?(\d{1,3}(,\d{3}){1,9}|\d{0,30})(\.\d{1,30}|(?<=\d)(/[1-9]\d{0,30})?)", number):
        return Fraction(number.replace(",", ""))
    return text


def asked(problem: Problem) -> Message:
    return {"role": "user", "content": f"{problem.question}\n\n{_REQUEST}"}
