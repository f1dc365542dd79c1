"""Which contexts the suite reads, and how many questions each gets."""

import math
from itertools import count
from typing import NamedTuple

from regraft.data.long_texts import KINDS
from regraft.evaluation.long.haystacks import HAYSTACKS, needle_questions
from regraft.evaluation.sizes import LongSuite

# More needles would crowd out the text, and compete for a cache that keeps only some tokens.
_TOKENS_A_DENSITY, _MOST_DENSITY = 2000, 8
# Questions about a text's own sentences add nothing to it, but more texts tell more than more questions on one.
_TOKENS_A_SENTENCE, _MOST_SENTENCES = 40, 24
_SMALLEST_ROUND = 39  # questions; a smaller suite reads only the first kinds of context


class Job(NamedTuple):
    """One context, which each model reads once."""

    haystack: str
    length: int
    density: int
    round: int
    questions: int

    @classmethod
    def fullest(cls, haystack: str, length: int, round: int = 0) -> "Job":
        density = min(max(length // _TOKENS_A_DENSITY, 1), _MOST_DENSITY)
        sentences = min(length // _TOKENS_A_SENTENCE, _MOST_SENTENCES) if haystack in KINDS else 0
        return cls(haystack, length, density, round, needle_questions(haystack, density) + sentences)


def plan(sizes: LongSuite) -> list[Job]:
    """Return the jobs that ask enough questions at each length."""
    if not sizes.questions:
        return []
    lengths = sizes.all_lengths
    synthetic = max(lengths) if sizes.synthetic_length is None else sizes.synthetic_length
    jobs = [job for length in lengths for job in _at_length(length, sizes.questions, length <= synthetic)]
    if 0 < synthetic < min(lengths):
        jobs += [Job.fullest(kind, synthetic) for kind in _first_kinds(sizes.questions) if kind not in KINDS]
    return jobs


def _first_kinds(questions: int) -> list[str]:
    return list(HAYSTACKS)[: math.ceil(len(HAYSTACKS) * questions / _SMALLEST_ROUND)]


def _at_length(length: int, questions: int, has_synthetic: bool) -> list[Job]:
    """Take a context of every kind, and more in turn until they hold enough. Half of the questions get needles."""
    kinds = [kind for kind in _first_kinds(questions) if has_synthetic or kind in KINDS]
    supply, jobs = (Job.fullest(kind, length, number) for number in count() for kind in kinds), list[Job]()
    while len(jobs) < len(kinds) or sum(job.questions for job in jobs) < questions:
        jobs.append(next(supply))

    def planted(density: int) -> int:
        return sum(needle_questions(job.haystack, density) for job in jobs)

    highest, texts = jobs[0].density, sum(job.haystack in KINDS for job in jobs)
    density = next((each for each in range(1, highest) if 2 * planted(each) >= questions), highest)
    sentences = max(math.ceil((questions - planted(density)) / texts), 2 * density)
    return [
        job._replace(
            density=density,
            questions=needle_questions(job.haystack, density) + (sentences if job.haystack in KINDS else 0),
        )
        for job in jobs
    ]
