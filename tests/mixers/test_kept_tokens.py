"""Kept tokens against their definition: the best N of the tokens that have left the window."""

import math

import pytest
import torch

from regraft.errors import UserError
from regraft.execution.weights import load_model
from regraft.exporters.runtimes import survey
from regraft.kernels.attention import attention_until, outputs_along
from regraft.mixers.attention.kept import expiries
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.span import Span
from regraft.model import HybridCache
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer

KEEPING = {"window_size": 6, "sink_tokens": 2, "kept_tokens": 70, "half_life": 100}


def visible_by_definition(scores, window, sinks, kept):
    """[T, T], from one head's scores."""
    visible = torch.zeros(len(scores), len(scores), dtype=torch.bool)
    for t, row in enumerate(visible):
        left = sorted(range(sinks, t - window + 1), key=lambda s: -scores[s])
        row[[*range(min(sinks, t + 1)), *left[:kept], *range(max(t - window + 1, 0), t + 1)]] = True
    return visible


def masked_attention(q, k, v, visible):
    k, v, visible = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v, visible))
    return (q @ k.mT / q.shape[3] ** 0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ v


@pytest.fixture(scope="module")
def model(tiny_llama):
    model = load_model(open_model(tiny_llama).apply(per_layer([KEEPING] * 4)), dtype=torch.float32)
    torch.manual_seed(0)
    for block in model.blocks:
        block.mixer.scorer.weight = torch.nn.Parameter(torch.randn_like(block.mixer.scorer.weight), False)
    return model


@pytest.mark.parametrize(("window", "sinks", "kept"), [(1, 0, 1), (5, 2, 3), (20, 4, 150), (280, 4, 64)])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_query_sees_the_best_tokens_that_have_left_its_window(window, sinks, kept, with_gradients):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 300, 8, requires_grad=with_gradients) for heads in (4, 2, 2))
    spec = AttentionSpec(heads=4, head_groups=2, head_size=8, window_size=window, sink_tokens=sinks, kept_tokens=kept)
    scores = torch.randn(2, 2, 300)
    expiry, _ = expiries(spec, scores, Span.plain(2, 300))
    visible = torch.stack([visible_by_definition(each.tolist(), window, sinks, kept) for each in scores.flatten(0, 1)])
    actual = attention_until(q, k, v, k[:, :, :0], v[:, :, :0], expiry)
    expected = masked_attention(q, k, v, visible.unflatten(0, (2, 2)))
    torch.testing.assert_close(actual, expected)
    if with_gradients:
        gradients = [torch.autograd.grad(out.sin().sum(), (q, k, v)) for out in (actual, expected)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_layer_ranks_by_its_scorer_and_the_half_life(model):
    mixer, hidden, span = model.blocks[0].mixer, torch.randn(1, 200, 32), Span.plain(1, 200)
    q, k, v = mixer.project(hidden)
    visible = []
    for head, weight in enumerate(mixer.scorer.weight):
        key, value = k[0, :, head], v[0, :, head]
        norms = torch.stack([key.norm(dim=1), value.norm(dim=1)], dim=1).log()
        scores = torch.cat([q[0, :, 2 * head : 2 * head + 2].flatten(1), key, value, norms], dim=1) @ weight
        visible.append(visible_by_definition((scores + math.log(2) * torch.arange(200) / 100).tolist(), 6, 2, 70))
    expected = masked_attention(*mixer.position(q, k, v, span), torch.stack(visible)[None])
    torch.testing.assert_close(mixer.features(hidden, span), expected.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("pieces", [[70] + [1] * 40 + [130], [100, 1, 1, 60, 78], [77, 1, 1, 161]])
@torch.no_grad()
def test_repeated_tokens_are_kept_alike_however_the_calls_are_split(model, pieces):
    ids, cache = torch.randint(3, 9, (2, 240), generator=torch.Generator().manual_seed(0)), HybridCache()
    logits = torch.cat([model(piece, cache=cache).logits for piece in ids.split(pieces, dim=1)], dim=1)
    torch.testing.assert_close(logits, model(ids, use_cache=False).logits, atol=2e-4, rtol=1e-4)


@torch.no_grad()
def test_an_unfitted_scorer_gives_a_plain_window_of_all_the_slots(tiny_llama):
    ids, plain = torch.randint(3, 259, (1, 150)), {"window_size": 76, "sink_tokens": 2}
    ours, theirs = (
        load_model(open_model(tiny_llama).apply(per_layer([mixer] * 4)), dtype=torch.float32)(ids).logits
        for mixer in (KEEPING, plain)
    )
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


def test_only_a_model_with_kept_tokens_needs_the_newer_format(tiny_llama):
    keeping = open_model(tiny_llama).apply(per_layer([KEEPING] * 4))
    assert keeping.architecture.to_config()["format_version"] == 2
    for undoing in {"kept_tokens": 0}, {"window_size": None}:
        config = keeping.apply(per_layer([undoing] * 4)).architecture.to_config()
        assert config["format_version"] == 1 and "kept_tokens" not in str(config) and "half_life" not in str(config)


def test_the_plugin_refuses_kept_tokens_and_says_how_to_rebuild(tiny_llama):
    keeping = open_model(tiny_llama).apply(per_layer([KEEPING, None, {"kv_heads": {"1": KEEPING}}]))
    (obstacle,) = survey(keeping.architecture)["vllm"]
    assert obstacle.startswith("layers [0, 2]: ") and "'kept_tokens'" in obstacle and "regraft retrofit" in obstacle


@pytest.mark.parametrize(
    ("mixer", "message"),
    [({"kept_tokens": 8}, "needs a window_size"), ({"window_size": 8, "half_life": 8}, "needs kept_tokens")],
)
def test_settings_that_would_do_nothing_are_refused(tiny_llama, mixer, message):
    with pytest.raises(UserError, match=message):
        open_model(tiny_llama).apply(per_layer([mixer] * 4))


@pytest.mark.parametrize("on_cpu_kernel", [True, False])
@pytest.mark.parametrize(("length", "queries", "size"), [(300, 131, 8), (70, 70, 64), (5, 1, 2)])
def test_one_softmax_gives_the_output_under_every_set_of_keys(monkeypatch, on_cpu_kernel, length, queries, size):
    monkeypatch.setattr("regraft.kernels.attention._suits_cpu_kernel", lambda *_: on_cpu_kernel)
    torch.manual_seed(0)
    q, k, v, directions = (torch.randn(heads, length, size) for heads in (4, 2, 2, 4))
    steps = torch.arange(length)
    expiry = steps[:, None] + torch.randint(1, length, (2, length, 5))
    actual = outputs_along(q[:, -queries:], k, v, directions[:, -queries:], expiry)
    for each in range(5):
        visible = (steps <= steps[:, None]) & (steps[:, None] < expiry[:, None, :, each])
        expected = (masked_attention(q[None], k[None], v[None], visible[None])[0] * directions).sum(-1)
        torch.testing.assert_close(actual[..., each], expected[:, -queries:], atol=1e-4, rtol=1e-4)
