import pytest

from regraft.evaluation.windows import mark_inside_windows
from regraft.surgery.blueprint import open_model


@pytest.mark.parametrize(("sinks", "marked"), [({"sink_tokens": 4}, True), ({"sink_logit": True}, False)])
def test_a_short_text_tests_only_a_window_with_sink_logits(tiny_llama, sinks, marked):
    teacher = open_model(tiny_llama)
    hybrid = teacher.apply({"decoder": {"block": {"mixer": {"window_size": 64, **sinks}}}})
    results = {"likelihood": {"end": 32, "by_position": []}}
    mark_inside_windows(results, hybrid.architecture, teacher.architecture)
    assert results["likelihood"].get("inside_windows", False) == marked


def test_each_group_of_figures_is_marked_by_its_own_longest_text(tiny_llama):
    teacher = open_model(tiny_llama)
    hybrid = teacher.apply({"decoder": {"block": {"mixer": {"window_size": 64}}}})
    short, long, band = {"length": 64}, {"length": 60, "longest_text": 65}, {"end": 64}
    whole, recall, task = {"end": 128, "by_position": [band]}, {"by_length": [{"length": 32}]}, {"longest_text": 9}
    suite, tasks = {"by_length": [short, long]}, {"length": task, "by_length": {"longest_text": 99}}
    results = {"long_context": whole, "recall": {"pass_key": recall}, "long_suite": suite, "tasks": tasks}
    mark_inside_windows(results, hybrid.architecture, teacher.architecture)
    assert all(figures["inside_windows"] for figures in (short, band, recall, task))
    assert not any("inside_windows" in figures for figures in (long, whole, suite, tasks, results))
