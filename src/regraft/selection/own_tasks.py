"""The user's own tasks in a search: the teacher's replies to them, as calibration texts and to compare others with."""

from collections.abc import Sequence
from itertools import islice

from transformers import PreTrainedTokenizerBase

from regraft.data.calibration import CalibrationText
from regraft.data.chat import ChatFormat, shared_start
from regraft.data.corpus import Split
from regraft.data.prompt_texts import prompt_texts
from regraft.data.traces import Exchange
from regraft.evaluation.asking import Mark, Marks, ask
from regraft.evaluation.respondent import Respondent
from regraft.evaluation.tasks import Question, Task
from regraft.execution.weights import Loader
from regraft.selection.task_parts import MOST_CALIBRATION_TEXTS, Part, TaskParts
from regraft.surgery.blueprint import Blueprint

_QUESTIONS_A_TEXT = 16  # about as many as a built-in text has
_LONG_ENOUGH = 0.7  # of the context


class OwnTasks:
    """`loader.base` is the teacher. Every rank makes the same calls."""

    def __init__(self, tasks: Sequence[TaskParts], loader: Loader, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tasks, self._loader, self._tokenizer = tasks, loader, tokenizer
        self._teachers: dict[int, Marks] = {}

    def reach(self, context: int) -> bool:
        """Whether the prompts are long enough to show what a cache must keep at this context."""
        return any(len(prompt) >= _LONG_ENOUGH * context for each in self.tasks for prompt in each.calibration.prompts)

    def texts(self, split: Split, count: int) -> list[CalibrationText]:
        """Return `count` texts of each task, or more where they hold few questions. "train" is the calibration part."""
        by_task = [self._texts(each.calibration if split == "train" else each.trials, count) for each in self.tasks]
        # The tasks take turns, so that any first few texts have them all.
        return [texts[turn] for turn in range(max(map(len, by_task))) for texts in by_task if turn < len(texts)]

    def teacher_marks(self, part: Part) -> Marks:
        """The replies are stored in the user's cache folder, so a run that resumes does not ask again."""
        if id(part) not in self._teachers:
            loader = self._loader.for_decoding()
            teacher = Respondent.of(loader.base, loader.decoder(loader.base), "teacher")
            self._teachers[id(part)] = ask(part.task, teacher, self._tokenizer)
        return self._teachers[id(part)]

    def marks(self, student: Blueprint, name: str, tasks: Sequence[Task]) -> list[Marks]:
        respondent = Respondent(self._loader.for_decoding().decoder(student), name)
        return [ask(task, respondent, self._tokenizer) for task in tasks]

    def _texts(self, part: Part, count: int) -> list[CalibrationText]:
        marks = self.teacher_marks(part).each
        exchanges = list(map(self._exchange, part.task.questions, part.prompts, marks))
        texts, questions = [], 0
        for text in islice(prompt_texts(self._tokenizer, exchanges), min(4 * count, MOST_CALIBRATION_TEXTS)):
            texts.append(text)
            questions += sum(column - 1 not in text.answers for column in text.answers)
            if len(texts) >= count and questions >= count * _QUESTIONS_A_TEXT:
                break
        return texts

    def _exchange(self, question: Question, prompt: list[int], mark: Mark) -> Exchange:
        if not question.choices:
            return Exchange(prompt, mark.written.tokens)
        text = question.with_each_choice(ChatFormat(self._tokenizer), self._tokenizer)[mark.written.tokens[0]]
        start = min(shared_start(prompt, text), len(text) - 1)
        return Exchange(text[:start], text[start:])
