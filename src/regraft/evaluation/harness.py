"""Any task of EleutherAI's lm-evaluation-harness, run by that library on a model that is already loaded."""

import contextlib
import math
import sys
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.errors import UserError, import_extra, suggest
from regraft.evaluation.estimates import around
from regraft.evaluation.harness_model import harness_model
from regraft.evaluation.scoring import NO_MEMO, Memo
from regraft.execution.ranks import share
from regraft.model import RegraftForCausalLM

PREFIX, KEPT = "lm-eval:", "kept_"
_BATCH = 8


class _HarnessMetric(NamedTuple):
    value: float
    standard_error: float | None
    is_score: bool  # higher is better, and no group sums it up


class _HarnessRun(NamedTuple):
    metrics: dict[str, dict[str, _HarnessMetric]]  # by task
    longest_text: int


class HarnessTask:
    """A task, group or tag of the library, or the path of a task's YAML file. Its data is loaded at once."""

    def __init__(self, name: str, limit: int, shots: int | None, seed: int, chat_template: bool = False) -> None:
        self.name, self._limit, self._shots, self._seed, self._chat_template = name, limit, shots, seed, chat_template
        self._library = import_extra("lm_eval", "lm-eval", f"The task {PREFIX}{name}")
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

    def compare(
        self,
        model: RegraftForCausalLM,
        teacher: RegraftForCausalLM | None,
        tokenizer: PreTrainedTokenizerBase,
        memo: Memo = NO_MEMO,
    ) -> dict[str, dict[str, Any]]:
        """Run the task on both models. Return its figures, or those of each task in its group, as JSON by name."""

        def run(one: RegraftForCausalLM) -> _HarnessRun:
            return self._run(one, tokenizer) if one is model else memo.once(self.name, self._run, one, tokenizer)

        ours, *others = share(filter(None, (model, teacher)), run)
        return {
            task: _figures(metrics, others[0].metrics[task] if others else {}) | {"longest_text": ours.longest_text}
            for task, metrics in ours.metrics.items()
        }

    def _run(self, model: RegraftForCausalLM, tokenizer: PreTrainedTokenizerBase) -> _HarnessRun:
        longest = 0

        def note_length(_: object, __: object, output: Any) -> None:
            nonlocal longest
            cache = output.past_key_values
            longest = max(longest, 1 + (output.logits.shape[1] if cache is None else cache.longest))

        with contextlib.redirect_stdout(sys.stderr), model.register_forward_hook(note_length):
            results = self._library.simple_evaluate(
                harness_model(model, tokenizer, self._chat_template, _BATCH),
                tasks=[self.name],
                task_manager=self._manager,
                num_fewshot=self._shots,
                limit=self._limit,
                log_samples=False,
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
                found[task][name] = _HarnessMetric(value, error if isinstance(error, float) else None, is_score)
    return found


def _figures(ours: dict[str, _HarnessMetric], theirs: dict[str, _HarnessMetric]) -> dict[str, Any]:
    both = ours | {f"teacher_{name}": metric for name, metric in theirs.items()}
    figures = {name: around(metric.value, metric.standard_error).to_json() for name, metric in both.items()}
    return figures | {f"{KEPT}{name}": _kept(ours[name], metric) for name, metric in theirs.items() if metric.is_score}


def _kept(ours: _HarnessMetric, theirs: _HarnessMetric) -> dict[str, float | None] | None:
    """The library's errors are not paired, so the interval is wider than a built-in task's."""
    if not theirs.value > 0:
        return None
    ratio, error = ours.value / theirs.value, None
    if ours.standard_error is not None and theirs.standard_error is not None:
        error = math.hypot(ours.standard_error, ratio * theirs.standard_error) / theirs.value
    return around(ratio, error).to_json()
