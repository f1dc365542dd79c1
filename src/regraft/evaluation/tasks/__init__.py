"""Benchmarks with right answers: multiple choice, and problems that a model works out in writing."""

from regraft.evaluation.tasks.catalogue import BENCHMARKS, Task, load_task
from regraft.evaluation.tasks.marks import Marks

__all__ = ["BENCHMARKS", "Marks", "Task", "load_task"]
