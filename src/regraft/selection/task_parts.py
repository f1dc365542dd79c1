"""Divides the user's questions into those that calibrate, those that choose, and those that give the verdict.

The division depends only on the questions' content: not on their order, their file or a seed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from regraft.data.chat import ChatFormat
from regraft.errors import UserError
from regraft.evaluation.prefixes import prefix_tree, text_groups
from regraft.evaluation.tasks import Question, Task
from regraft.evaluation.tasks.own import check_lengths
from regraft.evaluation.used import question_digest

USUAL_LIMIT = 2400
MOST_CALIBRATION_TEXTS = 16  # of one task

# The share of a task's questions that each of the first two parts takes, and the most that it has use for.
_CALIBRATION, _MOST_CALIBRATING = 1 / 6, 256
_TRIALS, _MOST_IN_TRIALS = 1 / 3, 600
_LARGEST_DOCUMENT = 0.3  # of a task's questions; one that has more is divided among the parts
_SHORTEST_SHARED = 64  # tokens
_PARTS = range(3)

Prompts = Mapping[str, list[int]]
"""By the digest of the question."""


@dataclass(frozen=True)
class Part:
    task: Task
    prompts: list[list[int]]

    @property
    def tokens(self) -> int:
        """What a model reads to answer them all, with each shared prefix once."""
        return _tokens_read(self.prompts)


@dataclass(frozen=True)
class TaskParts:
    calibration: Part
    """Fits the scorers and quantisers, and fills the damage table."""
    trials: Part
    """Chooses among layouts."""
    held_out: Part
    repeats: int
    """Rows that ask what another does. Asked twice, a question would count as twice the evidence."""
    past_limit: int
    shares_documents: bool
    """Whether a held-out question is on a document that another part has too."""

    @property
    def name(self) -> str:
        return self.held_out.task.name

    @property
    def parts(self) -> tuple[Part, Part, Part]:
        return self.calibration, self.trials, self.held_out


def divided(tasks: Sequence[Task], tokenizer: PreTrainedTokenizerBase, limit: int, longest: int) -> list[TaskParts]:
    """Divide at most `limit` questions of each task. A prompt of `longest` tokens or more is refused.

    Tasks are divided together, since two of them may ask about one document.
    """
    distinct = [_by_digest(task) for task in tasks]
    asked = [dict(sorted(questions.items())[:limit]) for questions in distinct]
    chat = ChatFormat(tokenizer)
    for task, questions in zip(tasks, asked, strict=True):
        check_lengths(
            replace(task, questions=sorted(questions.values(), key=lambda each: each.row)), tokenizer, longest
        )
    prompts = {digest: question.prompt(chat) for questions in asked for digest, question in questions.items()}

    members = [set(questions) for questions in asked]
    part_of = _dealt(sorted(_documents(sorted(prompts), prompts, members)), members, prompts)
    found = []
    for task, every, questions in zip(tasks, distinct, asked, strict=True):
        digests = [[digest for digest in questions if part_of[digest] == part] for part in _PARTS]
        if not all(digests):
            raise UserError(
                f"The task {task.name} has too few different questions to calibrate on some, choose on others and "
                f"judge on the rest: {len(questions):,}. Give some hundreds."
            )
        calibration, trials, held_out = (
            Part(replace(task, questions=[questions[digest] for digest in each]), [prompts[digest] for digest in each])
            for each in digests
        )
        used = calibration.prompts + trials.prompts
        saved = _tokens_read(used) + held_out.tokens - _tokens_read(used + held_out.prompts)
        counts = len(task.questions) - len(every), len(every) - len(questions)
        found.append(TaskParts(calibration, trials, held_out, *counts, saved > max(map(len, used)) / 2))
    return found


def questions_for(held_out: int) -> int:
    """Return about how many questions a task needs, for this many to be held out."""
    return min(round(held_out / (1 - _CALIBRATION - _TRIALS)), held_out + _MOST_CALIBRATING + _MOST_IN_TRIALS)


def _by_digest(task: Task) -> dict[str, Question]:
    """Of the rows that ask the same, take the first that has an answer."""
    questions = sorted(task.questions, key=lambda each: (each.marker is None, each.row), reverse=True)
    return {question_digest(each): each for each in questions}


def _documents(digests: list[str], prompts: Prompts, tasks: Sequence[set[str]]) -> Iterator[list[str]]:
    """Group the questions by their document, which may stand before them or after. Divide a group that is too large."""
    numbers = min(
        text_groups([prompts[digest] for digest in digests]),
        text_groups([prompts[digest][::-1] for digest in digests]),
        key=lambda numbers: len(set(numbers)),
    )
    groups = defaultdict(list)
    for digest, number in zip(digests, numbers, strict=True):
        groups[number].append(digest)
    for group in groups.values():
        if all(len(task.intersection(group)) <= max(_LARGEST_DOCUMENT * len(task), 1) for task in tasks):
            yield group
        elif len(group) < len(digests):
            yield from _documents(group, prompts, tasks)
        else:
            yield from ([digest] for digest in group)


def _dealt(documents: Sequence[list[str]], tasks: Sequence[set[str]], prompts: Prompts) -> dict[str, int]:
    """Give each document in turn to the part that is emptiest. Return the part of each question."""
    wanted = [_wanted_sizes([prompts[digest] for digest in task]) for task in tasks]
    sizes, part_of = Counter[tuple[int, int]](), dict[str, int]()
    for document in documents:
        counts = {at: count for at, task in enumerate(tasks) if (count := len(task.intersection(document)))}
        # Half of the document counts, so that a large one does not go to a part that has little room left.
        fullness = [
            min((sizes[at, part] and sizes[at, part] + count / 2) / wanted[at][part] for at, count in counts.items())
            for part in _PARTS
        ]
        part = fullness.index(min(fullness))
        sizes.update({(at, part): count for at, count in counts.items()})
        part_of |= dict.fromkeys(document, part)
    return part_of


def _wanted_sizes(prompts: Sequence[list[int]]) -> tuple[float, float, float]:
    """Calibration reads only a few texts, so where each question has its own, it takes only a few questions."""
    questions_a_text = sum(map(len, prompts)) / _tokens_read(prompts)
    calibration = min(_CALIBRATION * len(prompts), _MOST_CALIBRATING, MOST_CALIBRATION_TEXTS * questions_a_text)
    trials = min(_TRIALS * len(prompts), _MOST_IN_TRIALS)
    return calibration, trials, len(prompts) - calibration - trials


def _tokens_read(prompts: Sequence[list[int]]) -> int:
    return sum(segment.length for segment in prefix_tree(prompts, _SHORTEST_SHARED).walk())
