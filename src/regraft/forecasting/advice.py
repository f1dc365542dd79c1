"""What a forecast's figures mean, in words: which to choose, and what to know before relying on them."""

from collections.abc import Mapping
from dataclasses import replace

from regraft.forecasting.deployment import WEIGHT_BITS, Deployment
from regraft.forecasting.figures import CLEAR_GAIN, Contender, Speedups
from regraft.forecasting.host import MOST_GPUS, USUAL_FLOPS_A_BYTE, Host, can_split, in_gibibytes
from regraft.forecasting.server import Load, Server
from regraft.perf.goal import Goal
from regraft.plan.cache_flags import FP8, INT4

_LITTLE_GAIN = 1.3


def verdict_on(
    loads: Mapping[Contender, Load], teacher: Server, deployment: Deployment
) -> tuple[Contender | None, str]:
    """Choose by throughput, and say why. An 8-bit cache is taken to keep the answers, and a 4-bit one is not."""
    rates = {name: load.tokens_per_second for name, load in loads.items()}
    hybrid, kv8 = loads["hybrid"], loads["kv8"]
    if not hybrid.requests and not kv8.requests:
        if rates["kv4"]:
            return "kv4", f"Only the 4-bit cache ({INT4.option}) fits. {_remedies(teacher, deployment)}"
        return None, f"{_why_nothing_fits(teacher, deployment)} {_remedies(teacher, deployment)}"
    if rates["hybrid"] > CLEAR_GAIN * rates["kv8"]:
        reason = f"{_lead(hybrid, kv8, deployment)}.{_on_4_bits(rates)}"
        return "hybrid", f"The hybrid is the better choice, if it keeps your answers: {reason}"
    if not hybrid.requests:
        return "kv8", f"The 8-bit cache ({FP8.option}) is the better choice, since the hybrid does not fit."
    if max(rates["hybrid"], rates["kv8"]) <= CLEAR_GAIN * rates["teacher"]:
        return "teacher", (
            "Neither a hybrid nor an 8-bit cache gains much here. The hybrid would write "
            f"{rates['hybrid'] / rates['teacher']:.2f}× the teacher's tokens a second, {_why_little(hybrid, kv8)}."
        )
    return "kv8", (
        f"The 8-bit cache ({FP8.option}) is the better choice: it needs no retrofit, and the hybrid would write only "
        f"{rates['hybrid'] / rates['kv8']:.2f}× its tokens a second, {_why_little(hybrid, kv8)}."
        f"{_on_decoding_alone(hybrid, kv8)}"
    )


def notes_on(loads: Mapping[Contender, Load], light: Speedups, goal: Goal, host: Host) -> list[str]:
    notes, hybrid = [], loads["hybrid"]
    if 0 < light.batch < goal.batch:
        notes.append(
            f"A batch of {goal.batch} does not fit at {light.context:,} tokens, so the light load has {light.batch}."
        )
    if "batch" in goal.model_fields_set and (light.max_speedup or light.speedup or _LITTLE_GAIN) < _LITTLE_GAIN:
        remedy = " Quantising those would do more than any KV cache." if host.weight_bits >= 16 else ""
        notes.append(
            f"At batch {light.batch} there is little speed to gain, since a step mostly reads weights.{remedy}"
        )
    if hybrid.requests < hybrid.requests_in_memory:
        notes.append(
            f"vLLM admits at most {hybrid.requests:,} requests here, unless you raise its --max-num-seqs. "
            f"The hybrid's memory would hold {hybrid.requests_in_memory:,}."
        )
    if hybrid.running < hybrid.requests:
        notes.append(
            f"With replies this short, only about {hybrid.running:,} of the hybrid's requests would be running, since "
            f"vLLM reads prompts {host.limits.step_tokens:,} tokens a step (--max-num-batched-tokens)."
        )
    if host.device.bandwidth is None:
        return [*notes, "These figures are calculated for this machine. For another, give --device, such as h100."]
    if host.device.gpu is None:
        notes.append(f"This device's arithmetic is taken to be a usual GPU's: {USUAL_FLOPS_A_BYTE} FLOPs a byte read.")
    return [
        *notes,
        "These figures are calculated, and have not been measured in vLLM on any GPU. They assume that the hybrid's "
        "cache is read as our kernels read it on an H100, the others at the speed of the memory, and that the hybrid's "
        f"prefill is as fast as the teacher's.{_on_slack(loads)}",
    ]


def _on_slack(loads: Mapping[Contender, Load]) -> str:
    """Say how much slower than assumed the hybrid's kernel may be, since that is the least certain figure."""
    hybrid, kv8 = loads["hybrid"], loads["kv8"]
    if not 0 < CLEAR_GAIN * kv8.tokens_per_second < hybrid.tokens_per_second:
        return ""
    slowdown = 1 + (hybrid.tokens_per_second / kv8.tokens_per_second - 1) / hybrid.cache_time_share
    return f" The 8-bit cache would catch up if the hybrid's cache took {slowdown:.1f}× as long to read."


def _lead(hybrid: Load, kv8: Load, deployment: Deployment) -> str:
    if not kv8.requests:
        return f"neither the teacher nor its 8-bit cache has room for a request of {deployment.longest:,} tokens"
    gain = hybrid.tokens_per_second / kv8.tokens_per_second
    faster = f"it would write {gain:.2f}× the tokens a second of the 8-bit cache ({FP8.option})"
    if hybrid.requests <= kv8.requests:
        return faster
    return f"{faster}, and admit {hybrid.requests:,} requests at once to its {kv8.requests:,}"


def _on_4_bits(rates: Mapping[Contender, float]) -> str:
    if rates["hybrid"] > CLEAR_GAIN * rates["kv4"]:
        return ""
    return (
        f" The 4-bit cache ({INT4.option}) would write {rates['kv4'] / rates['hybrid']:.2f}× the hybrid's tokens with "
        "no retrofit, so it is better still if your answers survive its coarser rounding. `regraft eval` tests both."
    )


def _why_little(hybrid: Load, kv8: Load) -> str:
    if hybrid.request_bytes >= kv8.request_bytes:
        return "since each request has too few tokens of its own for it to take less memory"
    if hybrid.prefill_time_share > 0.5:
        return f"since prefill takes {hybrid.prefill_time_share:.0%} of its time, and no smaller cache shortens that"
    return "since a decode step goes mostly on the weights"


def _on_decoding_alone(hybrid: Load, kv8: Load) -> str:
    gain = hybrid.decode_tokens_per_second / kv8.decode_tokens_per_second
    if gain <= CLEAR_GAIN:
        return ""
    return f" In decoding alone it gains {gain:.2f}×, which counts if your prompts are mostly cached or read elsewhere."


def _why_nothing_fits(teacher: Server, deployment: Deployment) -> str:
    host = teacher.host
    if teacher.kv_memory:
        room = in_gibibytes(teacher.kv_memory)
        return f"A request of {deployment.longest:,} tokens does not fit in {room}, even with the hybrid's cache."
    weights = in_gibibytes(host.weight_bytes(teacher.model) / host.gpus)
    return (
        f"The model does not fit, and no smaller KV cache can change that. Of {in_gibibytes(host.device.memory)}"
        f"{' on each GPU' if host.gpus > 1 else ''}, its weights need {weights}, and vLLM itself about "
        f"{in_gibibytes(host.own_bytes(teacher.model))}."
    )


def _remedies(teacher: Server, deployment: Deployment) -> str:
    """Name the flags with which the teacher would serve the workload."""
    host = teacher.host

    def first_to_fit(hosts: Mapping[str, Host]) -> str | None:
        servers = {flag: Server(teacher.model, each) for flag, each in hosts.items()}
        return next((flag for flag, server in servers.items() if server.load(deployment).requests), None)

    counts = [count for count in range(host.gpus + 1, MOST_GPUS + 1) if can_split(teacher.model, count)]
    more = first_to_fit({f"--gpus {count}": replace(host, gpus=count) for count in counts if not host.on_cpu})
    fewer = first_to_fit(
        {f"--weights {name}": replace(host, weight_bits=WEIGHT_BITS[name]) for name in ("fp8", "int4")}
    )
    if more or fewer:
        return f"The teacher would fit with {' or with '.join(filter(None, (more, fewer)))}."
    return f"Try a larger {'--device' if host.stated_kv_memory is None else '--kv-memory'}."
