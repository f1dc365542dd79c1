"""Any task of EleutherAI's lm-evaluation-harness, run by that library on a model that is already loaded."""

import contextlib
import math
import sys
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple, cast

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from regraft.errors import UserError, import_extra, suggest
from regraft.evaluation.comparison import Comparison
from regraft.evaluation.estimates import around
from regraft.evaluation.harness_model import harness_model
from regraft.evaluation.metrics import HARNESS_PREFIX, KEPT
from regraft.evaluation.panel import Panel
from regraft.evaluation.respondent import Respondent
from regraft.evaluation.scoring import Memo
from regraft.execution.ranks import share
from regraft.model.decoder import Decoder
from regraft.stock.decoder import StockDecoder

_BATCH = 8


class _HarnessMetric(NamedTuple):
    value: float
    standard_error: float | None
    is_score: bool  # higher is better, and no group sums it up
    scores: list[float]  # of each question, if they lie from 0 to 1 and `value` is their mean


class _HarnessRun(NamedTuple):
    metrics: dict[str, dict[str, _HarnessMetric]]  # by task
    longest_text: int


class HarnessTask:
    """A task, group or tag of the library, or the path of a task's YAML file. Its data is loaded at once."""

    def __init__(self, name: str, limit: int, shots: int | None, seed: int, chat_template: bool = False) -> None:
        self.name, self._limit, self._shots, self._seed, self._chat_template = name, limit, shots, seed, chat_template
        self._library = import_extra("lm_eval", "lm-eval", f"The task {HARNESS_PREFIX}{name}")
        is_file = name.endswith((".yaml", ".yml"))
        self._manager = import_extra("lm_eval.tasks", "lm-eval", name).TaskManager(include_defaults=not is_file)
        if not is_file and name not in self._manager.all_tasks:
            hint = suggest(name, self._manager.all_tasks)
            raise UserError(f"lm-eval has no task '{name}'. {hint if len(hint) < 200 else 'See `lm-eval ls tasks`.'}")
        try:
            with contextlib.redirect_stdout(sys.stderr):
                self._manager.load([name])
        except Exception as error:  # a task's YAML and its data set can raise anything
            raise UserError(f"lm-eval cannot load '{name}': {error}") from error

    def compare(self, panel: Panel, tokenizer: PreTrainedTokenizerBase, memo: Memo) -> dict[str, dict[str, Any]]:
        """Run the task on each model. Return its figures, or those of each task in its group, as JSON by name."""

        def run(one: Respondent) -> _HarnessRun:
            with one.running():
                if one is panel.model:
                    return self._run(one.model, tokenizer)
                return memo.once((self.name, one.flag), self._run, one.model, tokenizer)

        if panel.teacher and panel.teacher.model.architecture.stock_class:
            panel = replace(panel, flags=())  # the library would give a stock class a cache that does not round
        ours, *others = share(panel.respondents, run)
        results = {}
        for task, metrics in ours.metrics.items():
            theirs, *flagged = [each.metrics[task] for each in others] or [{}]
            flags = {flag.name: _figures(each, theirs) for flag, each in zip(panel.flagged, flagged, strict=True)}
            results[task] = _figures(metrics, theirs) | {"flags": flags, "longest_text": ours.longest_text}
        return results

    def _run(self, decoder: Decoder, tokenizer: PreTrainedTokenizerBase) -> _HarnessRun:
        model = decoder.model if isinstance(decoder, StockDecoder) else cast(PreTrainedModel, decoder)
        longest = 0

        def note_length(_: object, __: object, output: Any) -> None:
            nonlocal longest
            cache = output.past_key_values
            longest = max(longest, 1 + (output.logits.shape[1] if cache is None else cache.get_seq_length()))

        with contextlib.redirect_stdout(sys.stderr), model.register_forward_hook(note_length):
            results = self._library.simple_evaluate(
                harness_model(model, tokenizer, self._chat_template, _BATCH),
                tasks=[self.name],
                task_manager=self._manager,
                num_fewshot=self._shots,
                limit=self._limit,
                log_samples=True,
                bootstrap_iters=1000,
                fewshot_random_seed=self._seed,
                apply_chat_template=self._chat_template,
                fewshot_as_multiturn=self._chat_template,
            )
        return _HarnessRun(_metrics(results), longest)


def _metrics(results: dict[str, Any]) -> dict[str, dict[str, _HarnessMetric]]:
    """The library names a figure "metric,filter", and its standard error "metric_stderr,filter"."""
    found: dict[str, dict[str, _HarnessMetric]] = {}
    for task, figures in results["results"].items():
        found[task], groups = {}, [group for group, parts in results["group_subtasks"].items() if task in parts]
        for key, value in figures.items():
            metric, comma, selection = key.partition(",")
            if comma and not metric.endswith("_stderr") and isinstance(value, int | float):
                error = figures.get(f"{metric}_stderr,{selection}")
                is_summed_up = any(key in results["results"].get(group, ()) for group in groups)
                is_score = bool(results["higher_is_better"].get(task, {}).get(metric)) and not is_summed_up
                name = key.removesuffix(",none")
                scores = _scores(results, task, metric, selection)
                is_mean = scores and all(isinstance(each, int | float) and 0 <= each <= 1 for each in scores)
                scores = [*map(float, scores)] if is_mean and math.isclose(fmean(scores), value) else []
                found[task][name] = _HarnessMetric(value, error if isinstance(error, float) else None, is_score, scores)
    return found


def _scores(results: dict[str, Any], task: str, metric: str, selection: str) -> list[Any]:
    """Return the metric's value for each question of a task, or of all the tasks in a group."""
    if parts := results["group_subtasks"].get(task):
        return [each for part in parts for each in _scores(results, part, metric, selection)]
    samples = sorted(results["samples"].get(task, []), key=lambda sample: sample["doc_id"])
    return [sample.get(metric) for sample in samples if sample["filter"] == selection]


def _figures(ours: dict[str, _HarnessMetric], theirs: dict[str, _HarnessMetric]) -> dict[str, Any]:
    both = ours | {f"teacher_{name}": metric for name, metric in theirs.items()}
    figures: dict[str, Any] = {
        name: around(metric.value, metric.standard_error).to_json() for name, metric in both.items()
    }
    pairs = {}
    for name, metric in theirs.items():
        if metric.is_score and metric.scores and ours[name].scores:
            compared = Comparison.of(ours[name].scores, metric.scores, range(len(metric.scores))).to_json()
            figures[KEPT + name], pairs[name] = compared["kept"], compared["pairs"]
        elif metric.is_score:
            figures[KEPT + name] = _unpaired_ratio(ours[name], metric)
    return figures | {"pairs": pairs}


def _unpaired_ratio(ours: _HarnessMetric, theirs: _HarnessMetric) -> dict[str, float | None] | None:
    """For a score that is no mean over questions, the library's own errors are all that there is."""
    if not theirs.value > 0:
        return None
    ratio, error = ours.value / theirs.value, None
    if ours.standard_error is not None and theirs.standard_error is not None:
        error = math.hypot(ours.standard_error, ratio * theirs.standard_error) / theirs.value
    return around(ratio, error).to_json()
