"""`regraft forecast`, against figures that are worked out here. tests_serving/ checks its counts against vLLM's."""

import json
from pathlib import Path

import pytest

import regraft
from benchmarks.gpu import with_a_real_layout
from regraft import UserError
from regraft.forecasting.deployment import Deployment
from regraft.forecasting.host import Host
from regraft.forecasting.server import Server
from regraft.perf.goal import Goal
from regraft.surgery.outline import outline
from tests.forecasting.conftest import HEAD
from tests.tiny_stock import tiny_overlay, tiny_stock

GIB = 2**30
TABLE, TOKEN = 128_256 * 4096, 2 * 32 * 8 * 128 * 2  # parameters of the embeddings; bytes of KV cache
IN_LAYERS = 8_030_261_248 - 2 * TABLE
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64}


def requests(found):
    return [found.teacher_requests, found.kv8_requests, found.kv4_requests]


def test_the_teacher_s_throughput_counts_prefill_weights_and_cache(hybrid):
    found = regraft.forecast(hybrid(), device="h100", lengths="7750+500", kv_memory="40GiB")
    assert requests(found) == [40, 81, 154]  # of 8,000 tokens on average, at 512, 256 and 136 bytes a head
    weights, cache = 2 * (IN_LAYERS + TABLE) / (0.8 * 3350e9), 8000 * TOKEN / (0.8 * 3350e9)
    prefill = (2 * IN_LAYERS * 7750 + 2 * 32 * 4096 * 7750**2) / (0.6 * 989e12)
    load = found.loads["teacher"]
    assert load.decode_tokens_per_second == pytest.approx(40 / (weights + 40 * cache), rel=1e-3)
    assert load.tokens_per_second == pytest.approx(500 / (prefill + 500 * (weights / 40 + cache)), rel=0.02)
    assert found.requests > 2 * found.kv4_requests and found.choice == "hybrid"


def test_arithmetic_limits_a_large_batch_and_vllm_limits_its_size(hybrid):
    found = regraft.forecast(hybrid(), device="h100", lengths="20+20")
    assert found.requests == 1024 < found.loads["hybrid"].requests_in_memory and "--max-num-seqs" in found.notes[0]
    bound = 0.6 * 989e12 / (2 * (IN_LAYERS + TABLE))
    assert all(0.75 * bound < load.decode_tokens_per_second < bound for load in found.loads.values())
    assert found.choice == "teacher" and "Neither" in found.verdict


def test_short_replies_end_before_the_memory_is_full(hybrid):
    found = regraft.forecast(hybrid(), device="l40s", lengths="8092+100")
    assert found.loads["hybrid"].running == 25 < found.requests / 4 and "only about 25" in found.notes[0]


def test_long_replies_weigh_more_in_a_mix_since_they_stay_longer(hybrid):
    found = regraft.forecast(hybrid(), device="h100", lengths="1950+100, 7550+900", kv_memory="40GiB")
    assert found.teacher_requests == int(40 * GIB / ((0.1 * 2008 + 0.9 * 8008) * TOKEN))


def test_a_shared_prefix_is_held_and_read_once_and_can_favour_the_flag(hybrid):
    folder, flags = hybrid(), {"device": "h100", "lengths": "8100+100", "kv_memory": "4GiB"}
    apart, shared = regraft.forecast(folder, **flags), regraft.forecast(folder, shared_prefix="8k", **flags)
    assert apart.teacher_requests == 4
    assert shared.teacher_requests == pytest.approx((4 * GIB / TOKEN - 8000) / 158, rel=0.03)
    assert shared.loads["teacher"].prefill_time_share < 0.1 < 0.5 < apart.loads["teacher"].prefill_time_share
    assert shared.requests < shared.kv8_requests and shared.break_even["kv8"].smaller_from > 8200


def test_the_hybrid_wins_from_the_length_that_is_given_and_not_before(hybrid):
    folder = hybrid()
    even = regraft.forecast(folder, device="h100", lengths="8k+200").break_even
    assert even["teacher"].smaller_from < even["kv8"].smaller_from < even["kv4"].smaller_from
    first, last = even["kv8"].faster_from, even["kv8"].faster_until
    lengths = [0.8 * first, first, last, 1.2 * last]
    found = [regraft.forecast(folder, device="h100", lengths=f"{round(each) - 200}+200") for each in lengths]
    assert [each.choice for each in found] == ["kv8", "hybrid", "hybrid", "kv8"]
    assert "--kv-cache-dtype fp8) is the better choice" in found[-1].verdict and "prefill takes" in found[-1].verdict
    assert "In decoding alone it gains" in found[-1].verdict


def test_quantised_weights_leave_their_room_to_the_cache(hybrid):
    folder = hybrid()
    whole, fp8, int4 = (regraft.forecast(folder, device="l40s", weights=name) for name in (None, "fp8", "int4"))
    assert int4.weight_bytes == pytest.approx(4 * TABLE + IN_LAYERS * 4.156 / 8, rel=1e-3)
    assert int4.kv_memory_bytes - whole.kv_memory_bytes == pytest.approx(whole.weight_bytes - int4.weight_bytes)
    assert int4.speedup > fp8.speedup > whole.speedup
    assert fp8.loads["hybrid"].tokens_per_second > 1.3 * int4.loads["hybrid"].tokens_per_second  # by its arithmetic


def test_gpus_share_the_weights_and_the_kv_heads_or_else_copy_those(hybrid):
    folder, flags = hybrid(num_key_value_heads=2), {"device": "h100", "lengths": "30k", "kv_memory": "10GiB"}
    counts = [regraft.forecast(folder, gpus=gpus, **flags).teacher_requests for gpus in (1, 2, 4)]
    assert counts == [11, 22, 22]
    with pytest.raises(UserError, match="--gpus may be 1 or 2 or 4"):
        regraft.forecast(folder, gpus=3, **flags)


def test_every_layer_waits_for_the_gpu_with_the_largest_heads(hybrid):
    large, small = HEAD | {"kept": [128, 128, 128]}, HEAD | {"kept": [0, 0, 0]}
    even, uneven = hybrid("even", [large, small] * 4), hybrid("uneven", [large] * 4 + [small] * 4)
    shares = [regraft.forecast(each, device="h100", gpus=2).loads["hybrid"] for each in (even, uneven)]
    seconds = [load.cache_time_share / load.tokens_per_second for load in shares]
    assert seconds[1] == pytest.approx(1.9 * seconds[0], rel=0.05)


def test_a_model_that_does_not_fit_is_told_so_and_gets_no_speed_up(hybrid, cli):
    status, out, _ = cli("forecast", hybrid(**LLAMA_70B), "--device", "h100", "--json")
    found = json.loads(out)
    assert status == 0 and "The model does not fit" in found["verdict"]
    assert "would fit with --gpus 2 or with --weights int4" in found["verdict"]
    assert (found["choice"], found["requests"], found["speedup"], found["workloads"]) == (None, 0, None, [])


def test_no_speed_up_is_given_at_a_batch_that_does_not_fit(hybrid):
    found = regraft.forecast(hybrid(), device="h100", batch=16, context=32_000, kv_memory="16GiB")
    assert found.batch == found.teacher_requests == 4 and "A batch of 16 does not fit" in found.notes[0]
    assert all(each.batch * each.context * TOKEN < 16 * GIB for each in found.workloads) and found.workloads


def test_a_request_that_only_the_hybrid_holds(hybrid):
    found = regraft.forecast(hybrid(), device="l4", lengths="120k")
    assert (found.teacher_requests, found.kv8_requests, found.choice) == (0, 0, "hybrid") and found.requests > 0
    assert "has room for a request of 120,000 tokens" in str(found).replace("\n", " ")


def test_every_forecast_for_a_gpu_says_that_it_is_not_measured(hybrid):
    folder = hybrid()
    for device in ({"device": "t4", "weights": "int4"}, {"memory": "48GB", "bandwidth": "900GB/s"}):
        assert "have not been measured in vLLM on any GPU" in regraft.forecast(folder, **device).notes[-1]
    assert "for this machine" in regraft.forecast(folder).notes[-1]


def test_a_quantised_copy_of_the_teacher_gives_its_weights_from_its_config(hybrid, teacher):
    awq = teacher(quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128})
    folder = hybrid()
    read, stated = (regraft.forecast(folder, device="l4", **flags) for flags in ({"teacher": awq}, {"weights": "awq"}))
    assert read.weight_bytes == pytest.approx(stated.weight_bytes, rel=0.01) and read.weight_bytes < 6e9
    assert read.requests == pytest.approx(stated.requests, rel=0.02)


def test_an_overlay_is_forecast_as_its_whole_hybrid_is_and_the_flags_shrink_a_teacher_s_windows(tmp_path):
    model = tiny_stock("gemma2")
    overlay = tiny_overlay(model, kept=(8, 4, 1), bits=4, lifetimes=(8, 32, None))
    model.save_pretrained(tmp_path / "teacher")
    overlay.write(tmp_path / "overlay")
    regraft.attach(model, overlay).save_pretrained(tmp_path / "whole")
    flags = {"device": "h100", "kv_memory": "4MB"}
    with pytest.raises(UserError, match="Give --teacher"):
        regraft.forecast(tmp_path / "overlay", **flags)
    found = regraft.forecast(tmp_path / "overlay", teacher=tmp_path / "teacher", **flags)
    assert found.loads == regraft.forecast(tmp_path / "whole", **flags).loads and found.cache_ratio < 0.3
    assert found.loads["kv8"].request_bytes == found.loads["teacher"].request_bytes / 2


def test_a_model_that_is_no_hybrid_or_another_s_teacher_is_refused(hybrid, teacher):
    other = teacher(num_hidden_layers=4)
    with pytest.raises(UserError, match="retrofit --dry-run"):
        regraft.forecast(other, device="h100")
    with pytest.raises(UserError, match="not its teacher"):
        regraft.forecast(hybrid(), teacher=other, device="h100")


@pytest.mark.parametrize(("context", "requests", "timed"), [(8000, (32, 282), 4.62), (32000, (8, 88), 5.86)])
def test_an_h100_s_forecast_follows_its_timings(context, requests, timed):
    """`benchmarks.gpu` timed these, in equal memory."""
    teacher = outline(Path(__file__).parents[2] / "examples/llama-8b")
    host = Host.of(Goal(device="h100"), Deployment.of(context), teacher)
    theirs, ours = (
        batch / Server(model.architecture, host).step_seconds(batch, context)
        for model, batch in zip((teacher, with_a_real_layout(teacher)), requests, strict=True)
    )
    assert ours / theirs == pytest.approx(timed, rel=0.1)
