"""The operation on a server's pages. float64 takes the plain torch path, and the other dtypes the CPU's kernels."""

import pytest
import torch

from regraft.kernels import streams
from regraft.kernels.streams import paged_reference
from regraft.plan.cache_layout import GRID_STEPS
from tests.kernels.page_server import Server, expected_rows, scored_case, windowed
from tests.kernels.stream_cases import LAYOUTS, assert_rows_close, layout_of

each_path = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 5e-4)])
LENGTHS = 110, 28, 5
MIXED_STEPS = {0: 19, 1: 3}, {2: 2, 0: 1, 1: 13}, {1: 1, 0: 3, 2: 1}, {0: 1, 2: 1}, {1: 11, 0: 85, 2: 1}, {0: 1}


@each_path
@pytest.mark.parametrize("name", LAYOUTS)
def test_mixed_steps_follow_the_reference(name, dtype, tolerance):
    options = {"sink_logits": name == "mixed heads", "softcap": 3 if name == "finite lifetimes" else None}
    case = scored_case(*LAYOUTS[name], LENGTHS, dtype, **options)
    server = Server(case)
    for counts in MIXED_STEPS:
        server.step(counts)
    assert_rows_close(server.rows(), expected_rows(case, dtype, 0.3), tolerance)


@each_path
@pytest.mark.parametrize(("name", "window"), [("mixed heads", 1), ("finite lifetimes", 13), ("only a window", 200)])
def test_a_plain_window_needs_no_layout(name, window, dtype, tolerance):
    case = scored_case(*LAYOUTS[name], LENGTHS, dtype, sink_logits=True)
    server = Server(case, window=window)
    for counts in MIXED_STEPS:
        server.step(counts)
    expected = [windowed(row, window, case.layout.sinks, 0.3, case.sink_logits) for row in case.rows]
    assert_rows_close(server.rows(), expected, tolerance)


def test_every_bit_width_on_whole_blocks_of_many_pages():
    """The two paths attend to the same pages, since among so many codes a few fall on the other side of an edge."""
    heads = [((128, 77, 5 * bits), bits, 10 - bits) for bits in GRID_STEPS]
    layout = layout_of(40, *heads, block=128, sinks=4, lifetimes=(256, 512, None))
    server = Server(scored_case(layout, 2, (905, 770), torch.float32), page_tokens=16, scale=40**-0.5)
    pools = server.layer.pages.compressed.pools
    for counts in {0: 300, 1: 555}, {0: 595, 1: 212}, {0: 1, 1: 1}, {0: 9, 1: 2}:
        q, *_, batch, tables, expected = server.arguments(counts)
        server.step(counts)
        plain, ours = paged_reference.Step(server.layer.pages, batch, tables, len(q)), [x.clone() for x in pools]
        plain.attend(q, expected)
        assert_rows_close([torch.cat([outputs[-1] for outputs in server.outputs])], [expected[:-2]], 5e-4)
        plain.seal()
        assert all(found.ne(wanted).float().mean() < 1e-3 for found, wanted in zip(ours, pools, strict=True))


@each_path
def test_decoding_goes_on_as_requests_come_and_go(dtype, tolerance):
    """With no padding and the same buffers for its tables, the CPU replays a recorded step."""
    case = scored_case(*LAYOUTS["mixed heads"], (30, 12), dtype)
    server, buffers = Server(case), {}
    for counts in [{0: 1}] * 9 + [{1: 1, 0: 1}] * 6 + [{0: 1, 1: 1}] * 6 + [{0: 1}] * 9:
        q, k, v, hidden, batch, tables, output = server.arguments(counts, pad_tokens=0)
        batch = batch._replace(query_start_loc=batch.query_start_loc[:-1], seq_lens=batch.seq_lens[:-1])
        exact, sinks, *others = (
            buffers.setdefault((len(counts), n), table).copy_(table) for n, table in enumerate(tables.in_order())
        )
        server.layer.attend(q, k, v, hidden, batch, streams.PageTables(exact, sinks, tuple(others)), output)
        server.advance(counts, output)
    assert_rows_close(server.rows(), expected_rows(case, dtype, 0.3), tolerance)


@each_path
def test_a_request_reads_the_prefix_that_a_later_one_writes_in_the_same_step(dtype, tolerance):
    case = scored_case(*LAYOUTS["mixed heads"], (33, 33), dtype)
    case.rows[1], case.hidden[1] = case.rows[0], case.hidden[0]
    server = Server(case)
    for table, (tokens, _) in zip(server.tables, server.spans, strict=True):
        shared = max(32 // tokens, 1)
        table[1, :shared] = table[0, :shared]
    server.pasts[1] = 32
    server.step({1: 1, 0: 33})
    expected = expected_rows(case, dtype, 0.3)[0]
    assert_rows_close(server.rows(), [expected, expected[:, 32:]], tolerance)


@each_path
def test_rejected_drafts_leave_no_trace(dtype, tolerance):
    case = scored_case(*LAYOUTS["mixed heads"], (40, 40), dtype)
    server, (true, draft) = Server(case), case.rows
    server.step({0: 14})
    case.rows[0] = draft
    server.layer.attend(*server.arguments({0: 5}))  # it completes a block
    case.rows[0] = true
    for count in 1, 4, 21:
        server.step({0: count})
    assert_rows_close([torch.cat(server.outputs[0]).transpose(0, 1)], expected_rows(case, dtype, 0.3)[:1], tolerance)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_dummy_run_touches_only_page_zero(dtype):
    """vLLM warms up with tables of zeros, any bytes in that page, and lengths that no request could have."""
    server = Server(scored_case(*LAYOUTS["mixed heads"], (40, 40, 40), dtype))
    pages = server.layer.pages
    for pool in pages.compressed.pools:
        pool[0].random_(256)
    q, k, v, hidden, batch, tables, output = server.arguments({0: 30, 1: 1, 2: 9})
    for table in tables.in_order():
        table.zero_()
    batch.seq_lens.copy_(torch.tensor([5000, 777, 3, 50]))
    server.layer.attend(q, k, v, hidden, batch, tables, output)
    assert all(pool[1:].eq(255).all() for pool in pages.compressed.pools)
    assert pages.exact.keys[1:].isnan().all() and output[31:].eq(7).all()


def test_pages_and_inputs_that_do_not_suit_each_other_are_refused():
    server = Server(scored_case(*LAYOUTS["mixed heads"], [9], torch.float32))
    exact, sinks, window, scale, _, compressed, _ = server.layer.pages
    with pytest.raises(ValueError, match="pool 0 should have the shape"):
        streams.PagedLayer(exact, sinks, window, scale, None, compressed._replace(pools=compressed.pools[::-1]))
    with pytest.raises(ValueError, match=r"window and sinks are \(3, 16, 8, 2\), not \(3, 16, 8, 0\)"):
        streams.PagedLayer(exact, None, window, scale, None, compressed)
    q, k, v, hidden, *others = server.arguments({0: 9})
    with pytest.raises(ValueError, match="hidden should have the shape"):
        server.layer.attend(q, k, v, hidden[:, 1:], *others)
    with pytest.raises(ValueError, match="end to end"):
        server.layer.attend(q.mT.contiguous().mT, k, v, hidden, *others)
