"""Problems that a model works out in writing. Its final answer is picked out and compared with the right one."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from regraft.data.documents import Message
from regraft.evaluation.tasks.marking.maths import solves
from regraft.evaluation.tasks.marking.replies import after_reasoning
from regraft.evaluation.tasks.questions import Question, Task

_REQUEST = "Work it out step by step, and put the final answer in \\boxed{}."


class Problem(NamedTuple):
    question: str
    result: str
    working: str = ""


def problem_task(name: str, problems: Sequence[Problem], solved: Sequence[Problem], reply_tokens: int) -> Task:
    """Ask each problem after the `solved` ones, which stand as earlier turns."""
    examples: list[Message] = []
    for example in solved:
        working = f"{example.working}\nThe answer is \\boxed{{{example.result}}}."
        examples += [_asked(example), {"role": "assistant", "content": working}]

    def question(row: int, problem: Problem) -> Question:
        messages, marker = [*examples, _asked(problem)], partial(_solves, problem.result)
        return Question(row, name, problem.question, messages, answers=[problem.result], marker=marker)

    return Task(name, [question(*each) for each in enumerate(problems, 1)], reply_tokens, shots=len(solved))


def _solves(result: str, reply: str) -> bool:
    return solves(after_reasoning(reply), result)


def _asked(problem: Problem) -> Message:
    return {"role": "user", "content": f"{problem.question}\n\n{_REQUEST}"}
