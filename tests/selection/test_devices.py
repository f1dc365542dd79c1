import pytest
import torch

from regraft.errors import UserError
from regraft.perf import machine
from regraft.perf.devices import Device, serving_device, stated_device, weight_cost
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
        ({"bandwidth": "900", "memory": "24GB"}, "Give a unit"),
    ],
)
def test_a_device_that_makes_no_sense_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        stated_device(Goal.of(**flags))


def test_the_machine_is_measured_once_and_a_forecast_stores_nothing(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.delenv("REGRAFT_WEIGHT_COST")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    costs, teacher = iter([{1: 1.0, 8: 2.0}, {1: 1.0, 8: 3.0}]), open_model(tiny_llama)
    monkeypatch.setattr(machine, "measure_weight_costs", lambda *_: next(costs))
    assert serving_device(Goal(), teacher, remember=False).weight_cost(8) == 2 and not any(tmp_path.iterdir())
    assert [weight_cost(Goal(), teacher), weight_cost(Goal(), teacher), weight_cost(Goal(batch=1), teacher)] == [
        3,
        3,
        1,
    ]


def test_the_kernels_are_timed_at_every_batch(monkeypatch):
    monkeypatch.setattr(machine, "_CPU_BYTES", 8 << 20)
    costs = machine.measure_weight_costs.__wrapped__(64, 2, 16, torch.float32, torch.device("cpu"))
    assert list(costs) == [1, 4, 8, 32] and min(costs.values()) > 0
