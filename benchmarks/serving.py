"""A hybrid beside its teacher in one vLLM, with prefix caching on. Run it with the Python that vLLM is installed for.

    tests_serving/install.sh vllm vllm-kernels
    .venv-vllm/bin/python -m benchmarks.serving HYBRID [--teacher NAME] [--only ROW]... [--flag fp8] [--json]

The targets are for an eighth of the cache, and the exit status is 1 if one is missed.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from regraft.surgery.overlay import Overlay
from tests_serving import models, servers
from tests_serving.engines import engine
from tests_serving.scheduling import most_admitted, random_prompts, scheduled

BUDGET, SMALL_BUDGET = 2**32, 2**27  # bytes of KV cache
STEPS, REPEATS, QUESTION = 24, 3, 100

Figures = dict[str, float]
"""By name. More is better in all of them."""


class Served(NamedTuple):
    folder: Path
    is_eager: bool
    scale: float
    cache_dtype: str = "auto"

    def tokens(self, count: int) -> int:
        return round(count * self.scale)

    def engine(self, length: int, budget: int = BUDGET) -> Any:
        settings = {"max_model_len": length, "kv_cache_memory_bytes": int(budget * self.scale)}
        return engine(
            self.folder,
            enforce_eager=self.is_eager,
            disable_log_stats=True,
            kv_cache_dtype=self.cache_dtype,
            **settings,
        )


def admitted(served: Served) -> Figures:
    """Requests that decode at once in BUDGET, by vLLM's own scheduler. The model does not run."""
    with scheduled(
        served.folder, int(BUDGET * served.scale), served.tokens(8000) + 768, kv_cache_dtype=served.cache_dtype
    ) as llm:
        counts = {n: most_admitted(llm, random_prompts(itertools.repeat(served.tokens(n)))) for n in (8000, 1000)}
    return {f"requests of {length:,} tokens admitted": count for length, count in counts.items()}


def decoding(served: Served) -> Figures:
    """Tokens a second after prompts of 8,000 tokens."""
    length = served.tokens(8000)
    prompts = list(random_prompts([length] * 8))
    with served.engine(length + 192) as llm:
        return {f"decoding, {name}": _decoding_rate(llm, prompts[:n]) for n, name in ((8, "eight"), (1, "one"))}


def throughput(served: Served) -> Figures:
    """Tokens a second with as many requests as BUDGET admits."""
    return {f"throughput at {n:,} tokens": _rate_when_full(served, served.tokens(n)) for n in (8000, 32000)}


def first_token(served: Served) -> Figures:
    """Prompts a second, one at a time: of 4,000 tokens and a question, and then of the same with another question."""
    cold, warm, length = [], [], served.tokens(4000)
    with served.engine(length + 2 * QUESTION) as llm:
        for prefix in random_prompts([length] * (1 + REPEATS)):
            for seconds, question in zip((cold, warm), random_prompts([QUESTION] * 2), strict=True):
                seconds.append(_seconds(lambda prompt=prefix + question: _generate(llm, [prompt], 1)))
    return {
        "first token, cold": 1 / statistics.median(cold[1:]),
        "first token, shared": 1 / statistics.median(warm[1:]),
    }


def long_replies(served: Served) -> Figures:
    """Apriel-H1's measure: tokens a second for short prompts with long replies, here ten of 2,048 in SMALL_BUDGET."""
    length, prompts = served.tokens(2048), list(random_prompts([16] * 10))
    with served.engine(length + 16, SMALL_BUDGET) as llm:
        _generate(llm, prompts[:2], length // 8)
        return {"long replies": len(prompts) * length / _seconds(lambda: _generate(llm, prompts, length))}


def mixed(served: Served) -> Figures:
    """`vllm bench serve`, with 16 prompts of 200 to 3,800 tokens and replies of 13 to 243, in twice SMALL_BUDGET."""
    sizes = {"context": served.tokens(4096) + 64, "cache_bytes": int(2 * SMALL_BUDGET * served.scale)}
    server = servers.vllm(
        served.folder,
        "--kv-cache-dtype",
        served.cache_dtype,
        **sizes,
        threads=torch.get_num_threads(),
        compiled=not served.is_eager,
    )
    with server as client, tempfile.TemporaryDirectory() as scratch:
        flags = {
            "--base-url": str(client.base_url).removesuffix("/v1/"),
            "--model": servers.MODEL,
            "--tokenizer": served.folder,
            "--dataset-name": "random",
            "--random-input-len": served.tokens(2000),
            "--random-output-len": served.tokens(128),
            "--random-range-ratio": 0.9,
            "--num-prompts": 16,
            "--num-warmups": 1,
            "--temperature": 0,
            "--result-filename": Path(scratch, "result.json"),
        }
        command = [*servers.vllm_command(), "bench", "serve", "--ignore-eos", "--save-result"]
        subprocess.run([*command, *map(str, itertools.chain(*flags.items()))], check=True, stdout=sys.stderr)
        result = json.loads(Path(scratch, "result.json").read_text())
    if result["completed"] != flags["--num-prompts"]:
        raise RuntimeError(f"Only {result['completed']} requests were completed.")
    return {"mixed lengths": result["output_throughput"]}


ROWS = {row.__name__: row for row in (admitted, decoding, throughput, first_token, long_replies, mixed)}
TARGETS = {
    "requests of 8,000 tokens admitted": 6,
    "requests of 1,000 tokens admitted": 2,
    "decoding, eight": 2.6,
    "decoding, one": 1.3,
    "throughput at 32,000 tokens": 4,
    "first token, cold": 1,
    "first token, shared": 1 / 1.5,
}


def _greedy(length: int) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, detokenize=False)


def _generate(llm: Any, prompts: list[list[int]], length: int) -> None:
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], _greedy(length), use_tqdm=False)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _rate_when_full(served: Served, length: int) -> float:
    """Reading the prompts would take a CPU hours. So they are scheduled, and given their pages, with the model off.

    A decoding step then reads every one of those pages, and its work does not depend on what they hold.
    """
    with served.engine(length + 768) as llm:
        count = most_admitted(llm, random_prompts(itertools.repeat(length)))
        (model,) = llm.apply_model(lambda model: model)
        width = llm.llm_engine.model_config.get_hidden_size()

        def nothing(*arguments: Any, positions: torch.Tensor, **keywords: Any) -> torch.Tensor:
            return torch.zeros(positions.shape[-1], width, dtype=llm.llm_engine.model_config.dtype)

        switched_off = mock.patch.object(type(model), "__call__", nothing)
        return _decoding_rate(llm, list(random_prompts([length] * count)), switched_off)


def _decoding_rate(llm: Any, prompts: list[list[int]], while_reading: Any = None) -> float:
    """The median of REPEATS runs of STEPS steps, once every request has its first token."""
    steps, waiting = llm.llm_engine, set(map(str, range(len(prompts))))
    for name, prompt in zip(sorted(waiting), prompts, strict=True):
        steps.add_request(name, {"prompt_token_ids": prompt}, _greedy(steps.model_config.max_model_len - len(prompt)))
    with while_reading or nullcontext():
        while waiting:
            waiting -= {result.request_id for result in steps.step()}
    steps.step()
    rates = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        tokens = sum(len(steps.step()) for _ in range(STEPS))
        rates.append(tokens / (time.perf_counter() - start))
    steps.abort_request(list(map(str, range(len(prompts)))))
    return statistics.median(rates)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hybrid", type=Path)
    parser.add_argument("--teacher", help="By default, the one that the hybrid names.")
    parser.add_argument("--only", action="append", choices=list(ROWS), help="Run just these rows.")
    parser.add_argument("--flag", metavar="DTYPE", help="Also run the teacher with this --kv-cache-dtype, such as fp8.")
    parser.add_argument("--eager", action="store_true", help="Leave vLLM's compiler off.")
    parser.add_argument("--scale", type=float, default=1, help="Multiply lengths and budgets, for a trial run.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not (name := options.teacher or Overlay.read(options.hybrid).teacher.name):
        parser.error("the hybrid does not name its teacher, so give --teacher")

    folders, results = (models.teacher(name), options.hybrid), []
    for row in options.only or ROWS:
        teachers, ours = (ROWS[row](Served(folder, options.eager, options.scale)) for folder in folders)
        flagged = options.flag and ROWS[row](Served(folders[0], options.eager, options.scale, options.flag))
        for figure, value in ours.items():
            found = {"figure": figure, "teacher": teachers[figure], "hybrid": value, "ratio": value / teachers[figure]}
            results.append(found | {"target": TARGETS.get(figure), "flag": flagged and flagged[figure]})
            print(results[-1], file=sys.stderr)

    if options.json:
        print(json.dumps({"threads": torch.get_num_threads(), "results": results}, indent=2))
    else:
        for each in results:
            target = f" The target is {each['target']:.2f}×." if each["target"] else ""
            flag = f" With {options.flag}, the teacher has {each['flag']:.4g}." if options.flag else ""
            print("{figure}: {hybrid:.4g} against {teacher:.4g}, or {ratio:.2f}×.".format(**each) + target + flag)
    return any(each["ratio"] < (each["target"] or 0) for each in results)


if __name__ == "__main__":
    sys.exit(main())
