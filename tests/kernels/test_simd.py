"""The vector instructions, and the launcher that runs them on torch's threads."""

import platform
import threading
from pathlib import Path

import pytest
import torch

from regraft import kernels
from regraft.kernels.cpu import threads
from regraft.kernels.cpu.simd import LANES, exp2, read, write
from regraft.kernels.cpu.threads import Threaded
from tests.kernels.cases import CASES, delta_inputs, outputs_and_gradients, starts_at


@Threaded
def powers_of_two(first, last, arguments):
    x, y = arguments[0]
    for job in range(first, last):
        write(y, (job * LANES,), exp2(read(x, (job * LANES,))))


@Threaded
def add_into(first, last, arguments):
    x, y = arguments[0]
    for job in range(first, last):
        write(y, (job * LANES,), read(y, (job * LANES,)) + read(x, (job * LANES,)))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_exp2_is_accurate_and_exact_at_its_ends():
    x = torch.cat([torch.tensor([0, -127, -torch.inf]), torch.linspace(-125, 127, 100_000)])
    y = torch.empty_like(x)
    powers_of_two(len(x) // LANES + 1, x, y)
    assert y[:3].tolist() == [1, 0, 0]
    torch.testing.assert_close(y[3:].double(), x[3:].double().exp2(), rtol=3e-7, atol=0)


def test_bfloat16_is_rounded_as_torch_rounds_it_and_a_tail_stays_in_its_row():
    torch.manual_seed(0)
    x, y = torch.randn(2, 1008).bfloat16()
    wanted = torch.cat([(x + y)[:1001], y[1001:]])
    add_into(1008 // LANES, x[:1001], y[:1001])
    assert torch.equal(y, wanted)


def test_a_bound_call_does_every_job_once_each_time(set_threads):
    total = torch.zeros(5 * LANES, dtype=torch.bfloat16)
    launch = add_into.bind(5, torch.ones_like(total), total)
    for count in 1, 2, 3, 7:
        set_threads(count)
        launch()
    assert total.eq(4).all()


@pytest.mark.parametrize("case", CASES)
def test_results_do_not_depend_on_the_number_of_threads(case, set_threads):
    name, make = CASES[case]
    # Three heads of three tiles, so that threads meet inside a head.
    sizes = {"key_heads": 3, "heads": 3, "value_size": 72} if name == "delta_rule" else {}
    inputs = make(batch=1, **sizes) | ({} if case == "norm" else {"starts": starts_at(70, [40])})
    results = []
    for count in 1, 2, 5:
        set_threads(count)
        results.append(outputs_and_gradients(getattr(kernels, name), inputs))
        assert torch.get_num_threads() == count
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="counts threads in /proc")
def test_kernels_start_no_threads_of_their_own(set_threads):
    set_threads(3)
    torch.ones(1 << 20).sum()
    before = set(Path("/proc/self/task").iterdir())
    kernels.delta_rule(**delta_inputs())
    assert set(Path("/proc/self/task").iterdir()) <= before


def test_without_openmp_one_thread_does_every_share_and_says_so(set_threads, monkeypatch, capsys):
    set_threads(3)
    monkeypatch.setattr(threads.ctypes, "CDLL", lambda path: None)
    monkeypatch.setattr(threads, "_runner", threads._runner.__wrapped__)
    total = torch.zeros(5 * LANES, dtype=torch.bfloat16)
    for _ in range(2):
        add_into(5, torch.ones_like(total), total)
    assert total.eq(2).all()
    assert capsys.readouterr().err.count("run on one core") == 1


def test_python_threads_may_call_at_once():
    inputs, results = delta_inputs(), []
    callers = [threading.Thread(target=lambda: results.append(kernels.delta_rule(**inputs))) for _ in range(4)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    torch.testing.assert_close(results, [kernels.delta_rule(**inputs)] * 4, rtol=0, atol=0)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 is slow on denormals")
def test_denormals_are_flushed_inside_a_kernel_and_nowhere_else():
    inputs = delta_inputs(length=140)
    inputs["beta"].zero_()
    # The state falls to 1e-41 of what it was.
    inputs["log_decay"].fill_(-0.675)
    assert not kernels.delta_rule(**inputs)[1].any()
    assert torch.tensor(1e-20).square() > 0
