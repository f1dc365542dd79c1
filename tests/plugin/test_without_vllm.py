"""The plugin's own logic: its config, and its mixers on pages, beside one pass of the same mixers."""

import json
import pkgutil
from types import SimpleNamespace

import pytest
import torch

import regraft
import regraft.vllm
from regraft.errors import UserError
from regraft.execution.weights import load_model
from regraft.kernels import streams
from regraft.kernels.paged import PagedCache
from regraft.mixers.attention.attend import attend
from regraft.mixers.attention.spec import NO_SINK, AttentionSpec
from regraft.mixers.span import Span
from regraft.surgery.placement import per_layer
from regraft.vllm.layout import Head
from tests.kernels.stream_cases import layout_of, random_transforms

WINDOW = {"type": "attention", "window_size": 8}
CACHE = AttentionSpec.examples["compressed"]
LENGTH = 30
# The tokens [start, stop) that each of two requests brings to each step. vLLM puts those that are decoding first.
SCHEDULE = [
    [(0, 0, 11)],
    [(0, 11, 27), (1, 0, 5)],
    [(0, 27, 28), (1, 5, 28)],
    [(1, 28, 29), (0, 28, 29)],
    [(0, 29, 30), (1, 29, 30)],
]


def test_every_module_imports(plugin):
    names = [module.name for module in pkgutil.iter_modules(regraft.vllm.__path__)]
    assert "model" in names and all(map(plugin, names))


def served_config(plugin, teacher, folder, mixers, **overrides):
    regraft.convert(teacher, folder, [per_layer(mixers)])
    config = plugin("config").ServedConfig(**json.loads((folder / "config.json").read_text()))
    config.update(overrides)
    return config


@pytest.mark.parametrize(
    ("window", "its_type", "heads"),
    [
        (WINDOW, "full_attention", (4, 2)),
        (WINDOW | {"sink_tokens": 1}, "linear_attention", (32, 1)),
        (CACHE, "linear_attention", (4, 2)),
    ],
)
def test_the_config_says_which_layers_keep_a_state(plugin, tiny_llama, tmp_path, window, its_type, heads):
    """vLLM's own attention holds a plain window. Sink tokens, and a cache's exact tokens, are states of ours."""
    config = served_config(plugin, tiny_llama, tmp_path / "out", [None, window, {"type": "gdn"}, None])
    assert config.layer_types == ["full_attention", its_type, "linear_attention", "full_attention"]
    assert (config.num_attention_heads, config.num_key_value_heads) == heads
    assert (config.num_hidden_layers, config.head_dim, config.max_position_embeddings) == (4, 8, 512)


def test_an_override_picks_a_supernets_placement(plugin, tiny_llama, tmp_path):
    mixers = [{"type": "stochastic", "mixers": {"attention": {}, "gdn": {"type": "gdn"}}}] * 4
    config = served_config(plugin, tiny_llama, tmp_path / "out", mixers, placement="gdn")
    assert config.layer_types == ["linear_attention"] * 4 and config.mixer_prefixes == ["mixers.gdn."] * 4


@pytest.mark.parametrize(
    ("mixers", "message"),
    [
        ([None, WINDOW | {"kept_tokens": 4}], r"layer \[1\]: 'kept_tokens'.*regraft retrofit"),
        ([{"type": "per_head", "kv_heads": {"0": WINDOW | {"kept_tokens": 4}}}], "'kept_tokens'.*regraft retrofit"),
        ([{"type": "per_head", "kv_heads": {"0": {"cache": {"heads": CACHE["cache"]["heads"][:1]}}}}], "whole layers"),
        (
            [
                CACHE,
                {
                    "cache": CACHE["cache"]
                    | {"block": 2, "heads": [{"kept": [2, 1, 1], "key_bits": 4, "value_bits": 4}]}
                },
            ],
            "block",
        ),
    ],
)
def test_what_is_not_served_is_refused_by_name(plugin, tiny_llama, tmp_path, mixers, message):
    with pytest.raises(UserError, match=message):
        served_config(plugin, tiny_llama, tmp_path / "out", mixers)


def run_schedule(pages, advance, inputs, width):
    """Run `advance(step, output, *inputs)` on flat batches. Each input is [2, LENGTH, ...], and so is the result."""
    result = torch.zeros(2, LENGTH, width)
    for chunks in SCHEDULE:
        requests, totals = torch.tensor([(request, stop) for request, _, stop in chunks]).T
        decoding, prompts, edge = sum(stop - start == 1 for _, start, stop in chunks), [], 0
        for row, (_, start, stop) in enumerate(chunks):
            if row >= decoding:
                prompts.append(pages.Prompt.of(row, edge, edge + stop - start, stop, torch.device("cpu")))
            edge += stop - start
        flat = [torch.cat([each[request, start:stop] for request, start, stop in chunks]) for each in inputs]
        advance(
            pages.ScheduledBatch(requests, totals, LENGTH, decoding, prompts), output := torch.zeros(edge, width), *flat
        )
        sizes = [stop - start for _, start, stop in chunks]
        for (request, start, stop), part in zip(chunks, output.split(sizes), strict=True):
            result[request, start:stop] = part
    return result


@pytest.mark.parametrize("kind", ["gdn", "kda", "mamba", "mamba2"])
@torch.no_grad()
def test_a_recurrent_mixer_on_used_pages_gives_one_pass(plugin, tiny_llama, tmp_path, kind):
    regraft.convert(tiny_llama, tmp_path / "out", [per_layer([{"type": kind}])])
    mixer = load_model(tmp_path / "out", dtype=torch.float32).blocks[0].mixer
    torch.manual_seed(0)
    weights = {name: each + 0.1 * torch.randn_like(each) for name, each in mixer.state_dict().items()}  # opens its gate
    mixer.load_state_dict(weights)
    hidden = torch.randn(2, LENGTH, 32)
    expected = mixer(hidden, Span.plain(2, LENGTH))

    paged = plugin("recurrent").PagedMixer(mixer, 32, "layer")
    paged.mixer.load_state_dict(weights)
    paged.pages.kv_cache = tuple(torch.randn(2, *shape) for shape in paged.pages.get_state_shape())
    found = run_schedule(plugin("pages"), paged.advance, [hidden], 32)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_windows_on_scattered_pages_give_one_pass(plugin):
    windows = [{"window_size": 12, "sink_tokens": 2}, {"window_size": 6, "sink_logit": True}]
    specs = [AttentionSpec(heads=2, head_groups=1, head_size=8, **window) for window in windows]
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, LENGTH, 2, *shape) for shape in ((2, 8), (8,), (8,)))
    logits = torch.stack([torch.full((2,), NO_SINK), torch.randn(2)])
    expected = []
    for head, spec in enumerate(specs):
        own = q[:, :, head].transpose(1, 2), k[:, None, :, head], v[:, None, :, head]
        expected.append(attend(spec, *own, Span.plain(2, LENGTH), None, sink_logits=logits[head]))

    # Each request has 20 slots, in three pages of 7. Free memory holds NaN.
    memory = torch.full((2, 6, 7, 8), torch.nan)
    table, pool = torch.randperm(6).view(2, 3), SimpleNamespace(pages=[SimpleNamespace(prefix="pages")])
    heads = [Head(0, 0, 0, specs[0], place=0), Head(0, 1, 0, specs[1], place=14)]
    bounded = plugin("bounded").BoundedAttention(heads, pool, "layer")

    def advance(step, output, *inputs):
        pool.cache = lambda rows, stretches: PagedCache(*memory, table[step.pages[rows]], stretches)
        bounded.advance(step, output, *inputs, logits)

    found = run_schedule(plugin("pages"), advance, [q.flatten(3), k, v], 32)
    torch.testing.assert_close(found, torch.cat(expected, dim=1).transpose(1, 2).flatten(2), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("padding", [0, 48])
@torch.no_grad()
def test_compressed_caches_in_shared_slabs_give_one_pass(plugin, monkeypatch, padding):
    """Each of vLLM's blocks has two of the cache's, and one layer has empty streams. Free memory holds NaN."""
    module, sizes = plugin("streams"), {"block": 4, "lifetimes": (4, 12, None)}
    layouts = (
        layout_of(8, ((4, 2, 1), 6, 3), ((3, 1, 0), 4, 8), **sizes),
        layout_of(8, *[((2, 2, 2), 5, 5)] * 2, **sizes),
    )
    layers = [module.CachedAttention(layout, 4, 2, 32, f"layer.{n}") for n, layout in enumerate(layouts)]
    context, tables = {}, {}
    config = SimpleNamespace(
        cache_config=SimpleNamespace(block_size=8),
        compilation_config=SimpleNamespace(static_forward_context=context),
        model_config=SimpleNamespace(dtype=torch.float32, max_model_len=LENGTH),
    )
    module.declare_slabs(layers, config)
    monkeypatch.setattr(module, "get_forward_context", lambda: SimpleNamespace(attn_metadata=tables))
    torch.manual_seed(0)
    blocks, size = (
        torch.randperm(8).view(2, 4, 1),
        8 * next(iter(context.values())).get_kv_cache_spec(config).state_content_bytes,
    )
    for slab in {slab for layer in layers for slab, _ in layer.places.values()}:
        memory = torch.full((8, size + padding), 255, dtype=torch.uint8)[:, :size]
        slab.bind_kv_cache(memory.unflatten(1, (1, 8, -1)))

    transforms = random_transforms(layouts[0])
    q, k, v, scores = (torch.randn(2, LENGTH, 2, *shape) for shape in ((4, 8), (2, 8), (2, 8), (2,)))
    for layer in layers:
        layer.cache.load_state_dict(transforms._asdict(), strict=False)

    def advance(step, output, *inputs):
        for name, slab in context.items():
            tables[name] = (blocks[step.pages] * slab.block_step + torch.arange(2) * slab.part_step).flatten(1)
        for number, layer in enumerate(layers):
            layer.advance(step, output.view(-1, 2, 32)[:, number], *(x[:, number] for x in inputs))

    found = run_schedule(plugin("pages"), advance, [q, k, v, scores], 64).unflatten(2, (2, 4, 8))
    for number, layout in enumerate(layouts):
        expected = streams.attend(*(x[:, :, number].transpose(1, 2) for x in (q, k, v, scores)), layout, transforms)
        torch.testing.assert_close(found[:, :, number], expected.transpose(1, 2), atol=3e-4, rtol=0)
