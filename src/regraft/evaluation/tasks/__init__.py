"""Tasks: the benchmarks and a user's own. They give questions and mark replies, and run no model."""

from regraft.evaluation.tasks.catalogue import BENCHMARKS, load_task
from regraft.evaluation.tasks.choices import ChoiceTask
from regraft.evaluation.tasks.marking import same_reply
from regraft.evaluation.tasks.own import load_own_task
from regraft.evaluation.tasks.questions import Question, Task

__all__ = ["BENCHMARKS", "ChoiceTask", "Question", "Task", "load_own_task", "load_task", "same_reply"]
