"""Tokens a second and peak memory of `distill`, against a plain transformers loop.

python benchmarks/training.py [--model ID] [--steps 5] [--length 1024] [--only NAME ...]

All train the same GDN layers on the same rows by reverse KL, with AdamW, in the dtype that is faster here. The plain
loop runs twice: on stock classes alone (the student exported), and with the student in regraft's class, so that it
has regraft's kernels too. Each runs in a process of its own, and a step's time is the median after the first.

Targets: at least 1.5 times each plain loop's speed, in less memory, and at most 10% more memory for ten times the data.
The exit status is 1 if one is missed.
"""

import argparse
import json
import multiprocessing
import random
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import regraft

# What leave-one-out picks in SmolLM2-135M-Instruct.
LAYERS = [*range(3, 11), 17, 22, *range(25, 30)]
RATE = 1e-5
CONTENDERS = ("regraft", "plain_stock_classes", "plain_regraft_class", "regraft_ten_times_the_data")


def prepare(options: argparse.Namespace, folder: Path) -> str:
    """Write the data and the student, and return the dtype to compute in."""
    from regraft.model.device import compute_dtype, default_device
    from regraft.model.tokenizer import load_tokenizer
    from regraft.surgery.blueprint import open_model
    from regraft.surgery.placement import per_layer

    # The words do not affect the speed. Each is one token, so a row is one document, as the stock class needs.
    tokenizer, generator = load_tokenizer(options.model), random.Random(0)
    words = [word for word in map(tokenizer.decode, range(4000)) if word[:1] == " " and word[1:].isalpha()]
    for name, rows in (("data", 1000), ("more", 10_000)):
        with (folder / f"{name}.jsonl").open("w") as file:
            for _ in range(rows):
                print(json.dumps({"text": "".join(generator.choices(words, k=options.length - 4))}), file=file)

    teacher = open_model(options.model)
    mixers = [{"type": "gdn"} if layer in LAYERS else None for layer in range(len(teacher.architecture.mixers))]
    dtype = str(compute_dtype(default_device())).removeprefix("torch.")
    fit = {"type": "fit", **dict.fromkeys(("tokens", "length", "batch_tokens"), options.length)}  # opens the gates
    converted = teacher.apply(per_layer(mixers))
    regraft.distill(converted, folder / "student", teacher=teacher, config=settings(folder, fit, dtype))
    if "plain_stock_classes" in options.only:
        regraft.export(folder / "student", folder / "stock", "transformers")
    return dtype


def settings(folder: Path, stage: dict, dtype: str, data: str = "data") -> dict:
    quiet = {"generated": {"share": 0}, "held_out": {"tokens": 0}}
    return {"data": [str(folder / f"{data}.jsonl")], "stages": [stage], "dtype": dtype, **quiet}


def regraft_steps(options: argparse.Namespace, folder: Path, dtype: str, times: int) -> list[tuple[float, float]]:
    """The seconds and the loss of each step."""
    from regraft.surgery.blueprint import open_model

    sizes = {"tokens": times * options.steps * options.length, "length": options.length, "batch_tokens": options.length}
    stage = {"type": "distill", **sizes, "mixer_rate": RATE, "warmup": 0, "decay": "constant"}
    config = settings(folder, stage, dtype, "data" if times == 1 else "more")
    student = open_model(folder / "student")  # as a folder it would count as finished, and get a report
    regraft.distill(student, folder / "out", teacher=options.model, config=config, overwrite=True)
    rows = map(json.loads, (folder / "out" / "metrics.jsonl").read_text().splitlines())
    return [(row["seconds"], row["loss"]) for row in rows]


def plain_steps(options: argparse.Namespace, folder: Path, dtype_name: str, stock: bool) -> list[tuple[float, float]]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from regraft.data.stream import TokenStream
    from regraft.model.device import default_device  # importing regraft.model registers its class

    device, dtype = default_device(), getattr(torch, dtype_name)
    teacher = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    student = AutoModelForCausalLM.from_pretrained(folder / ("stock" if stock else "student"), dtype=dtype).to(device)
    student.requires_grad_(False)
    for layer in LAYERS:
        mixer = student.model.layers[layer].linear_attn if stock else student.blocks[layer].mixer
        mixer.float().requires_grad_(True)
    trained = [parameter for parameter in student.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, betas=(0.9, 0.95), weight_decay=0)
    stream = TokenStream([folder / "data.jsonl"], AutoTokenizer.from_pretrained(options.model), length=options.length)

    steps = []
    for _ in range(options.steps):
        started, batch = time.perf_counter(), stream.take(1).to(device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            with torch.no_grad():
                t = teacher(batch.input_ids, use_cache=False).logits.float().log_softmax(-1)
            s = student(batch.input_ids, use_cache=False).logits.float().log_softmax(-1)
        loss = (s.exp() * (s - t)).sum(-1)[batch.targets >= 0].mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()
        del s, t, loss
        steps.append((time.perf_counter() - started, value))
    return steps


def measure(name: str, options: argparse.Namespace, folder: Path, dtype: str) -> dict[str, object]:
    import torch

    if name.startswith("plain"):
        steps = plain_steps(options, folder, dtype, stock=name == "plain_stock_classes")
    else:
        steps = regraft_steps(options, folder, dtype, times=1 if name == "regraft" else 10)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "tokens_a_second": round(options.length / statistics.median(seconds for seconds, _ in steps[1:]), 1),
        "peak_memory_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak,
        "step_seconds": [round(seconds, 2) for seconds, _ in steps[: options.steps]],
        "losses": [round(loss, 4) for _, loss in steps[: options.steps]],
    }


def apart(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of 30 layers or more")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS[1:], default=CONTENDERS[1:], help="beside regraft")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        dtype = apart(prepare, options, Path(scratch))
        results = {name: apart(measure, name, options, Path(scratch), dtype) for name in ("regraft", *options.only)}
    ours, met = results["regraft"], {}
    for name in options.only:
        speed = ours["tokens_a_second"] / results[name]["tokens_a_second"]
        memory = ours["peak_memory_bytes"] / results[name]["peak_memory_bytes"]
        results[name] |= {"regraft_speed_over_this": round(speed, 2), "regraft_memory_over_this": round(memory, 2)}
        if name.startswith("plain"):
            met |= {f"1.5 times the speed of {name}": speed >= 1.5, f"less memory than {name}": memory < 1}
        else:
            met["no more memory for ten times the data"] = 1 / memory <= 1.1
    print(json.dumps({"dtype": dtype, **results, "met": met}, indent=2))
    sys.exit(not all(met.values()))


if __name__ == "__main__":
    main()
