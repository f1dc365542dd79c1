"""What a layer's step gives a GPU to do. The kernels are counted or compiled, and none is run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from regraft.kernels import gpu, streams
from regraft.mixers.attention.compressed import CompressedCache, CompressedState
from regraft.mixers.span import Span
from tests.kernels.interpreter import needs_triton
from tests.kernels.stream_cases import granite_layouts

pytestmark = needs_triton
KERNELS = ["store_tokens", "seal_blocks", "attend_exact", "attend_pages", "merge_parts"]
# The requests that are decoding, the long prompts and the short ones each attend to their pages in their own way.
WITH_A_PROMPT = [*KERNELS[:4], "restore_entries", "attend_restored", *KERNELS[3:]]


class Launches(TorchDispatchMode):
    """Lists the work that a call gives the device, and fails at any copy to it from the host.

    The tensors are on the meta device. They have no data, so any wait for a value raises an error too.
    """

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert not any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in tree_leaves(arguments)), operator
        if not operator.is_view and "empty" not in operator.__name__:
            self.names.append(operator.__name__)
        return operator(*arguments, **options or {})


@pytest.fixture
def launches_of(monkeypatch):
    """Gives what a second call of a function launches."""
    from triton.runtime.jit import KernelInterface

    launches = Launches()

    def record(kernel, grid):
        launches.names.append(kernel.fn.__name__)
        return lambda *_, **__: None

    def count(call):
        call()
        launches.names = []
        with launches:
            call()
        return launches.names.copy()

    monkeypatch.setattr(gpu, "suits", lambda x: True)
    monkeypatch.setattr(KernelInterface, "__getitem__", record)
    return count


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("layout", granite_layouts(128))
@pytest.mark.parametrize(("requests", "tokens", "longest_query"), [(1, 1, 1), (64, 256, 4), (40, 8192, 5000)])
def test_a_servers_step_is_five_or_eight_launches_and_no_wait(launches_of, layout, requests, tokens, longest_query):
    fitted = CompressedCache(layout, 1024).to("meta")
    exact = streams.ExactPages(*empty(2, 99, 4, 16, 128), empty(99, 4, 16, dtype=torch.float32))
    pools = tuple(empty(99, 2, layout.page_bytes(stream), dtype=torch.uint8) for stream in range(3))
    compressed = streams.Compressed(layout, fitted.transforms, fitted.scorer, pools)
    layer = streams.PagedLayer(exact, streams.ExactPages(*empty(2, 99, 4, 4, 128)), 128, 0.1, None, compressed)
    q, k, v = empty(tokens, 24, 128).split([16, 4, 4], dim=1)
    starts, table = empty(requests + 1, dtype=torch.int32), empty(requests, 2000, dtype=torch.int32)
    batch = streams.PackedBatch(starts, starts[1:], longest_query, 32000)
    arguments = q, k, v, empty(tokens, 1024), batch, streams.PageTables(table, table, (table,) * 3), empty(*q.shape)
    assert launches_of(lambda: layer.attend(*arguments)) == (WITH_A_PROMPT if longest_query > 4 else KERNELS)


def own_launches(launches_of, layout, batch, tokens):
    layer, state = CompressedCache(layout, 1024).to("meta"), CompressedState()
    q, k, v = empty(batch, tokens, 24, 128).transpose(1, 2).split([16, 4, 4], dim=1)
    span = Span(empty(batch, tokens, dtype=torch.int64), past=empty(batch, dtype=torch.int64), longest_past=7000)
    return launches_of(lambda: layer.attend(empty(batch, tokens, 1024), q, k, v, span, state))


@pytest.mark.parametrize("layout", granite_layouts(128))
@pytest.mark.parametrize("batch", [1, 64])
def test_our_own_decode_step_is_seven_launches_with_its_scoring(launches_of, layout, batch):
    names = own_launches(launches_of, layout, batch, 1)
    assert len(names) == 7 and sorted(names[2:]) == sorted(KERNELS)


def test_our_own_prefill_has_no_loop_over_heads_or_rows(launches_of):
    layouts = granite_layouts(128)
    few, many = own_launches(launches_of, layouts[0], 2, 3000), own_launches(launches_of, layouts[2], 9, 5000)
    assert few == many and len(few) < 70 and [name for name in few if name in WITH_A_PROMPT] == WITH_A_PROMPT


def test_the_kernels_compile_for_an_a100_a_consumer_card_and_an_h100(tmp_path):
    """The interpreter accepts code that the compiler refuses. The two cannot share a process."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.compile_kernels"]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True, stdout=subprocess.DEVNULL)
    compiled = [path.stem for path in tmp_path.rglob("*.cubin")]
    assert all(compiled.count(name) >= 3 for name in KERNELS) and set(WITH_A_PROMPT) <= set(compiled)
