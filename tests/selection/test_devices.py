import pytest

from regraft.errors import UserError
from regraft.perf import machine
from regraft.perf.cost import Cost
from regraft.perf.devices import Device, serving_device, stated_device
from regraft.perf.goal import Goal
from regraft.surgery.blueprint import open_model


@pytest.mark.parametrize("name", ["a100", "A100", "NVIDIA A100 80GB", "a100-sxm4-80gb"])
def test_a_gpu_is_known_however_it_is_typed(name):
    assert stated_device(Goal.of(device=name)).description == "A100 (80 GB, 2.04 TB/s)"


def test_weights_cost_their_bytes_until_arithmetic_is_the_limit():
    h100 = stated_device(Goal.of(device="h100"))  # 989 TFLOPS over 3.35 TB/s is a batch of 295
    assert [h100.weight_cost(batch) for batch in (1, 295, 590)] == [1, 1, 2]
    assert Device("", 1, {1: 1.0, 5: 3.0}).weight_cost(3) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"device": "h10"}, "'h100'"),
        ({"bandwidth": "900GB/s"}, "give its --memory"),
        ({"device": "h100", "memory": "48"}, "Give a unit"),
        ({"bandwidth": "900", "memory": "24GB"}, "Give a unit"),
    ],
)
def test_a_device_that_makes_no_sense_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        stated_device(Goal.of(**flags))


QUIET = {"1": 1.0, "4": 1.5, "8": 2.0, "32": 6.0, "cache": 1.0}


@pytest.fixture
def cost_when(tiny_llama, tmp_path, monkeypatch):
    """The weight cost at a batch of 8, when the kernels take the given seconds and the others their `QUIET` ones."""
    monkeypatch.delenv("REGRAFT_WEIGHT_COST")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def cost(seconds, remember=True):
        monkeypatch.setattr(machine, "time_kernels", lambda *_: QUIET | seconds)
        return serving_device(Goal(), open_model(tiny_llama), remember).weight_cost(8)

    return cost


def test_an_idle_machine_repeats_its_first_timing_and_a_forecast_stores_nothing(cost_when, tmp_path):
    assert cost_when({"8": 1.8}, remember=False) == 1.8 and not any(tmp_path.iterdir())
    assert [cost_when({}), cost_when({"8": 1.8}), cost_when({"cache": 1.1})] == [2, 2, 2]


@pytest.mark.parametrize(("busy", "cost"), [({"8": 7.0}, 7), ({"cache": 4.0}, 0.5)])
def test_a_busy_timing_neither_outlives_nor_replaces_a_quiet_one(cost_when, busy, cost):
    assert [cost_when(busy), cost_when({}), cost_when(busy), cost_when({"8": 1.9})] == [cost, 2, 2, 2]


@pytest.mark.parametrize("damaged", ["", "{}", "[]", "null", '{"8": 40.0}', "a digit"])
def test_a_damaged_timing_is_replaced(cost_when, tmp_path, damaged):
    cost_when({"8": 2.2})
    (file,) = tmp_path.rglob("*.json")
    file.write_text(file.read_text().replace("2.2", "0.2") if damaged == "a digit" else damaged)
    assert [cost_when({}), cost_when({"8": 2.2})] == [2, 2]


def test_the_kernels_are_timed_at_every_batch(tiny_llama, monkeypatch):
    monkeypatch.delenv("REGRAFT_WEIGHT_COST")
    costs = serving_device(Goal(), open_model(tiny_llama), remember=False).weight_costs
    assert list(costs) == [1, 4, 8, 32] and costs[32] > costs[1] > 0


def test_a_compressed_cache_costs_time_by_its_tokens_and_not_by_their_bits(tiny_llama):
    teacher = open_model(tiny_llama)

    def speedup(bits, on_cpu):
        cache = {"block": 16, "heads": [{"kept": [16, 8, 4], "key_bits": bits, "value_bits": bits}]}
        hybrid = teacher.apply({"decoder": {"block": {"mixer": {"cache": cache}}}})
        return Cost(teacher.architecture, 512, 8, 2, 1, on_cpu).speedup(hybrid.architecture)

    assert speedup(2, on_cpu=True) == speedup(8, on_cpu=True) < speedup(2, on_cpu=False)
    assert speedup(2, on_cpu=False) == speedup(8, on_cpu=False)
