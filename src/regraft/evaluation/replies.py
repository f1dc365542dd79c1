"""Whether a model still writes well on its own. One that scores well on given text can loop, or never stop."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from regraft.data.chat import TRACE_TOKENS, ChatFormat
from regraft.data.documents import after_trace
from regraft.evaluation.asking import Mark, task_exam
from regraft.evaluation.estimates import side_by_side
from regraft.evaluation.panel import Panel
from regraft.evaluation.scoring import common_limit
from regraft.evaluation.sizes import Sizes
from regraft.evaluation.tasks import Question, Task
from regraft.terminal import say

# None of these is among the seeds of the training data.
_OPEN_PROMPTS = (
    "Why do leaves change colour in autumn?",
    "Write a Python function that returns the factorial of n.",
    "Give me three tips for a long train journey.",
    "Tell a very short story about a robot that learns to paint.",
    "A box holds 12 pencils. How many pencils are in 7 boxes?",
    "Write a two-line thank-you note to a neighbour.",
    "What is the difference between weather and climate?",
    "How do I boil an egg?",
    "Rewrite this politely: Give me the report now.",
    "Describe a thunderstorm in two sentences.",
    "What is a variable in programming?",
    "Suggest a name for a bookshop, and say why it suits.",
    "Why do people yawn?",
    "What should I see on a first visit to Venice?",
    "Explain the rules of tic-tac-toe.",
    "I have just finished a hard project. How might I celebrate?",
)
# Questions that a small model can answer, and what a right answer contains. Only the last three questions
# contain their answers.
_QUIZ = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "Which planet is known as the Red Planet?": "mars",
    "Which is the largest ocean on Earth?": "pacific",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "Who painted the Mona Lisa?": "vinci",
    "What is the chemical formula of water?": "h2o|h₂o",
    "What do bees make from nectar?": "honey",
    "How many days are there in a week?": "7|seven",
    "How many sides does a triangle have?": "3|three",
    "Which day comes after Monday?": "tuesday",
    "What is the opposite of hot?": "cold",
    "What is the plural of child?": "children",
    "Which language is spoken in Brazil?": "portuguese",
    "What is 6 + 7?": "13|thirteen",
    "What is 9 times 4?": "36|thirty-six",
    "What is half of 50?": "25|twenty-five",
    "My cat is called Biscuit. What is my cat called?": "biscuit",
    "The parcel is in room 482. Which room is the parcel in?": "482",
    "Nora was born in Tallinn. Where was Nora born?": "tallinn",
}
QUIZ_QUESTIONS, _QUIZ_TOKENS = len(_QUIZ), 32
_NGRAM, _LOOPING_BELOW = 4, 0.5


def measure_replies(panel: Panel, tokenizer: PreTrainedTokenizerBase, sizes: Sizes) -> dict[str, Any]:
    """Measure the share of quiz answers that are right, and of open replies that end and that loop."""
    respondents, chat = [panel.model, *filter(None, [panel.teacher])], ChatFormat(tokenizer)
    limit, room = common_limit(*(each.model for each in respondents)), TRACE_TOKENS if chat.thinks else 0

    def fitting(prompts: Iterable[str]) -> list[Question]:
        return [question for question in map(_question, prompts) if len(question.prompt(chat)) < limit]

    def replies(name: str, questions: list[Question], tokens: int) -> list[list[Mark]]:
        exam = task_exam(Task(name, questions, room + tokens), tokenizer, limit)
        return [exam.put_to(each, tokenizer).each for each in respondents]

    def shares(name: str, marks: list[list[Mark]], holds: Callable[[Mark], bool]) -> dict[str, object]:
        ours, *theirs = ([*map(holds, each)] for each in marks)
        return side_by_side(name, ours, theirs[0] if theirs else None)

    questions, prompts = fitting(_QUIZ), fitting(_OPEN_PROMPTS)[: sizes.replies]
    if not questions:
        say(f"Leaving out generation: no prompt fits in {limit:,} tokens.")
        return {}
    answered = replies("Quiz", questions, min(_QUIZ_TOKENS, sizes.reply_tokens))
    results = {"questions": len(questions), **shares("correct", answered, lambda mark: bool(mark.score))}
    ours = answered[0]
    if prompts:
        written = replies("Replies", prompts, sizes.reply_tokens)
        ours = ours + written[0]
        results |= {"reply_tokens": room + sizes.reply_tokens}
        results |= shares("ended", written, lambda mark: mark.ended)
        results |= shares("looping", written, lambda mark: loops(mark.written.tokens))
        results["replies"] = [
            {"prompt": prompt.text, **dict(zip(("reply", "teacher_reply"), (one.reply for one in both), strict=False))}
            for prompt, *both in zip(prompts, *written, strict=True)
        ]
    return results | {"longest_text": max(mark.length for mark in ours)}


def loops(tokens: Sequence[int]) -> bool:
    """Whether most of a reply's runs of four tokens repeat earlier ones."""
    ngrams = [tuple(tokens[at : at + _NGRAM]) for at in range(len(tokens) - _NGRAM + 1)]
    return len(set(ngrams)) < _LOOPING_BELOW * len(ngrams)


def _question(prompt: str) -> Question:
    def is_right(reply: str) -> bool:
        return re.search(rf"\b({_QUIZ[prompt]})\b", after_trace(reply), re.IGNORECASE) is not None

    messages = [{"role": "user", "content": prompt}]
    return Question(0, "a built-in prompt", prompt, messages, marker=is_right if prompt in _QUIZ else None)
