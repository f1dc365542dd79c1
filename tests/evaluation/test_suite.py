import json
import re
import sys

import pytest
import torch

import regraft
from regraft.data.sources import as_sources
from regraft.evaluation import recall
from regraft.evaluation.asking import ask
from regraft.evaluation.respondent import Respondent
from regraft.evaluation.sizes import Sizes, lengths_up_to
from regraft.evaluation.suite import evaluate_with
from regraft.evaluation.summary import summarise
from regraft.evaluation.tasks import Question, Task
from regraft.execution.weights import Loader
from regraft.surgery.blueprint import open_model
from tests.data.samples import chat, sums, write_jsonl
from tests.tiny import save_tiny_llama

SMALL = Sizes(lengths=(128, 9999), tokens=200, long_texts=1, depths=2, replies=2, reply_tokens=4)


def evaluated(model, teacher, tokenizer, data=(), sizes=SMALL, **options):
    model, teacher = open_model(model), teacher and open_model(teacher)
    loader = Loader(teacher or model, torch.float32)
    return evaluate_with(loader, model, teacher, tokenizer, as_sources(data), "held_out", sizes, **options)


def is_teacher(model):
    return len(model.blocks) == 4


def test_the_default_needs_no_files_and_finds_a_model_equal_to_itself(other_llama, tokenizer):
    results = json.loads(json.dumps(evaluated(other_llama, other_llama, tokenizer), allow_nan=False))
    for part in ("likelihood", "long_context"):
        assert results[part]["kl"]["value"] == 0 and results[part]["agreement"]["value"] == 1
    assert results["long_context"]["end"] == 511  # cut to the model's limit
    assert [at["length"] for at in results["recall"]["pass_key"]["by_length"]] == [128, 512]
    assert [at["length"] for at in results["recall"]["several_keys"]["by_length"]] == [512]  # five do not fit in 128
    assert [one["reply"] == one["teacher_reply"] != "" for one in results["generation"]["replies"]] == [True, True]
    assert re.search(r"KL at 256–511 +0\.0000\n", summarise(results))


def test_recall_shows_the_depths_that_a_short_memory_loses(other_llama, tiny_llama, tokenizer, monkeypatch):
    def look_back(model, spans):
        """The teacher copies a key from anywhere, and the student from 220 tokens before it."""
        reach = 9999 if is_teacher(model) else 220
        found = [
            tokenizer.decode(ids[span.start : span.stop])
            in tokenizer.decode(ids[max(span.start - reach, 0) : span.start])
            for ids, span in spans
        ]
        return None, torch.tensor(found)

    monkeypatch.setattr(recall, "score_spans", look_back)
    sizes = Sizes(lengths=(200, 512), depths=2, key_rows=0)
    results = evaluated(other_llama, tiny_llama, tokenizer, tasks=["recall"], sizes=sizes)
    figures = results["recall"]["pass_key"]
    cells = {(cell["length"], cell["depth"]): cell["recall"]["value"] for cell in figures["cells"]}
    assert cells == {(200, 0.25): 1, (200, 0.75): 1, (512, 0.25): 0, (512, 0.75): 1}
    assert (figures["recall"]["value"], figures["teacher_recall"]["value"]) == (0.75, 1)
    assert re.search(r"512 tokens +○● 50% .* ●● 100%", summarise(results))


def test_generation_tells_a_looping_model_from_a_sound_one(other_llama, tiny_llama, tokenizer, script):
    script(lambda who, _: "Paris.<|end|>" if is_teacher(who.model) else "\x1b[2JParisian" + "abc" * 40)
    results = evaluated(other_llama, tiny_llama, tokenizer, tasks=["generation"], sizes=Sizes(replies=2))
    values = {name: figure["value"] for name, figure in results["generation"].items() if isinstance(figure, dict)}
    ours = {"correct": 0, "ended": 0, "looping": 1}
    assert values == ours | {"teacher_correct": 1 / 20, "teacher_ended": 1, "teacher_looping": 0}
    assert "\\x1b[2J" in summarise(results)


def test_batched_replies_come_back_in_order_and_within_the_models_limit(student, tokenizer):
    def replies(*texts):
        task = Task("", [Question(0, "", text, chat(text)) for text in texts], reply_tokens=6)
        return [mark.written.tokens for mark in ask(task, Respondent(student, ""), tokenizer).each]

    texts = "x" * 490, "Hi", "Why is that?"
    assert [*map(len, replies(*texts))] == [3, 6, 6] and replies(*texts) == [replies(text)[0] for text in texts]


def test_data_is_scored_once_however_many_tokens_are_asked_for(cli, other_llama, tiny_llama, tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "sums.jsonl", sums(3))
    status, out, _ = cli("eval", other_llama, "--teacher", tiny_llama, "--data", path, "--task", "likelihood", "--json")
    figures = json.loads(out)["likelihood"]
    length = len(tokenizer.apply_chat_template(chat(*sums(1)[0].values()), return_dict=False))
    assert (status, figures["tokens"]) == (0, 3 * (length - 1))
    assert figures["kl"]["low"] > 0.1


def test_long_texts_come_from_running_text_where_there_is_enough(other_llama, tokenizer, tmp_path):
    (tmp_path / "long.txt").write_text(" ".join(map(str, range(2000))))
    data, sizes = (
        [tmp_path / "long.txt", write_jsonl(tmp_path / "sums.jsonl", sums(9))],
        Sizes(lengths=(200,), tokens=0),
    )
    results = evaluated(other_llama, None, tokenizer, data=data, tasks=["likelihood"], sizes=sizes)
    assert results["long_context"]["text"] == "held-out training data"  # a report names no file
    named = regraft.eval(other_llama, data=data, tasks=["likelihood"], context=200, tokens=16)
    assert named["long_context"]["text"] == str(data[0])
    assert "perplexity at 128–199" in summarise(results)


def test_benchmarks_put_the_teacher_beside_the_student(cli, other_llama, tiny_llama, shared):
    tasks = ("--task", f"piqa={shared}/data/piqa", "--task", f"gsm8k={shared}/data/gsm8k")
    status, out, _ = cli("eval", other_llama, "--teacher", tiny_llama, *tasks, "--limit", 2, "--answer-tokens", 2)
    assert status == 0 and "Recall" not in out
    for name in ("piqa", "gsm8k"):
        assert re.search(
            rf"{name}: 2 questions, 0-shot\n +accuracy( +[\d.]+% \[.*?\]){{2}}\n +minus the teacher's", out
        )


def test_lengths_fall_by_quarters():
    assert lengths_up_to(2048) == Sizes().lengths
    assert lengths_up_to(8000) == (500, 2000, 8000) and lengths_up_to(64) == (64,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--data", "missing.jsonl"), "missing.jsonl does not exist"),
        (("--task", "recal"), "Did you mean 'recall'"),
        (("--task", "mmlu=missing.csv"), "missing.csv does not exist"),
        (("--task", "lm-eval:piqa"), "needs the 'lm-eval' extra"),
        (("--context", 513), "past the model's limit of 512"),
        (("--task", "long=256,513"), "past the model's limit of 512"),
        (("--task", "long=8k"), "such as long=8000,32000"),
    ],
)
def test_mistakes_are_refused_before_a_model_is_loaded(cli, tiny_llama, monkeypatch, arguments, message):
    monkeypatch.setattr("regraft.execution.weights.Loader.model", None)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    status, out, err = cli("eval", tiny_llama, *arguments)
    assert (status, out) == (2, "") and message in err


def test_a_teacher_with_another_tokenizer_is_refused(cli, tiny_llama, tmp_path):
    saved = save_tiny_llama(tmp_path) / "tokenizer.json"
    saved.write_text(saved.read_text().replace("<|stop|>", "<|halt|>"))
    status, _, err = cli("eval", tiny_llama, "--teacher", tmp_path)
    assert status == 2 and "different tokenizers" in err


def test_lm_eval_agrees_with_the_built_in_task(cli, other_llama, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAFT_DTYPE", "float32")  # the two batch differently, so bfloat16 would break ties apart
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("REGRAFT_DTYPE", "float32")  # lm-eval keeps logits in bf16, which swaps close choices
    rows = [{"query": f"Question: {n}?", "choices": [f"{n}th", f"x{n * n}", "none"], "gold": n % 3} for n in range(30)]
    (tmp_path / "set").mkdir()
    path = write_jsonl(tmp_path / "set" / "test.jsonl", rows)
    task = {
        "task": "local",
        "dataset_path": str(tmp_path / "set"),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{query}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc_norm"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    tasks = ("--task", f"arc={path}", "--task", f"lm-eval:{tmp_path / 'local.yaml'}")
    results = json.loads(cli("eval", other_llama, "--teacher", tiny_llama, *tasks, "--json")[1])
    for prefix in ("", "teacher_"):
        theirs = results["lm_eval"]["local"][f"{prefix}acc_norm"]
        assert theirs["value"] == pytest.approx(results["tasks"]["arc"][f"{prefix}accuracy"]["value"])
        assert theirs["low"] < theirs["value"] < theirs["high"]
    assert results["lm_eval"]["local"]["kept_acc_norm"] == pytest.approx(results["tasks"]["arc"]["kept"])
    flags = results["lm_eval"]["local"]["flags"], results["tasks"]["arc"]["flags"]
    assert flags[0]["fp8"]["pairs"]["acc_norm"]["lost"] == pytest.approx(flags[1]["fp8"]["lost"], abs=1)
