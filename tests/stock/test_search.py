"""The one search, through a stock class."""

import numpy as np
import pytest
import torch

import regraft
from regraft.execution.journal import Journal
from regraft.execution.opening import in_own_class, open_any
from regraft.execution.weights import Loader
from regraft.kernels.attention import attention_weights
from regraft.model.tokenizer import load_tokenizer
from regraft.perf.goal import Goal
from regraft.selection.config import SearchConfig
from regraft.selection.context import SearchContext
from regraft.selection.methods.cache_estimates import cache_table
from regraft.selection.problem import SearchProblem
from regraft.stock.head import head_inputs_of
from regraft.stock.hooks import intercept
from regraft.stock.probing import attention_gradients
from regraft.surgery.overlay import Overlay
from tests.families import save_tiny_family
from tests.tiny_stock import save_tiny_stock

ROWS = {"texts": 0, "probes": 0, "long_probes": 2}
SMALL = {"sample": ROWS, "check": ROWS, "scorer_tokens": 1024}


def context_of(model, folder):
    config = SearchConfig(method="heads", **SMALL)
    problem = SearchProblem(model, model, Goal(cache=0.9), config)
    return SearchContext(Loader(model, torch.float32), problem, load_tokenizer(model), (), (), 0, Journal(folder))


def test_a_stock_class_gives_the_fit_and_the_damage_that_ours_does(tmp_path):
    ours = open_any(save_tiny_family(tmp_path / "teacher", "granite"))
    contexts = context_of(ours, tmp_path / "ours"), context_of(in_own_class(ours.location), tmp_path / "stock")
    first, second = (context.with_caches for context in contexts)
    for name in second.names:
        one, other = first.read(name), second.read(name)
        # Rounding can turn eigenvectors of like eigenvalues into each other, which these products do not show.
        if name.endswith("encoder"):
            one, other = (each @ each.swapaxes(1, 2) for each in (one, other))
        if not name.endswith("decoder"):
            assert np.linalg.norm(one - other) < 0.02 * np.linalg.norm(one), name
    first, second = (cache_table(context, context.menu).damage[:, 1:] for context in contexts)
    assert np.linalg.norm(first - second) < 0.05 * np.linalg.norm(first)


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "qwen3_5_text", "gemma4_text"])
def test_what_is_probed_gives_the_models_own_change_along_each_kv_head(kind, tmp_path):
    """With a soft cap, sink logits, a recurrence, and layers that share a cache."""
    blueprint, generator = open_any(save_tiny_stock(tmp_path, kind)), torch.Generator().manual_seed(0)
    teacher, survey = Loader(blueprint, torch.float32).decoder(blueprint), blueprint.architecture.survey
    ids, direction = torch.randint(3, 259, (1, 60), generator=generator), torch.randn(20, 64, generator=generator)
    layer = next(index for index, each in enumerate(survey.layers) if each.kind == "full" and index > 0)
    layer = next((each.donor for each in survey.layers if each.kind == "reader" and each.window is None), layer)

    # The derivative by a gain on each KV head's outputs at the last 20 tokens, in one plain pass.
    gains = torch.zeros(survey.layers[layer].kv_heads, requires_grad=True)

    def scaled(call):
        by_head = gains.repeat_interleave(call.q.shape[1] // len(gains))[:, None, None]
        return call.stock() * (1 + by_head * (torch.arange(60) >= 40)[:, None])

    with intercept(teacher.model, [layer, *survey.readers(layer)], scaled), head_inputs_of(teacher.model) as hidden:
        teacher.model(input_ids=ids, use_cache=False)
    (expected,) = torch.autograd.grad(hidden[0][0, 40:], gains, direction)

    ((_, inputs, gradient),) = attention_gradients(teacher, ids, 40, [layer], lambda hidden: direction)
    outputs = attention_weights(inputs.q[0], inputs.k[0], torch.arange(40, 60), inputs.softmax) @ inputs.v[0, :, None]
    torch.testing.assert_close((outputs * gradient.view_as(outputs)).sum((1, 2, 3)), expected, rtol=1e-2, atol=1e-2)
    assert expected.abs().max() > 0.5


def test_search_writes_the_overlay_that_it_found(tmp_path, quick_timing):
    teacher = save_tiny_stock(tmp_path / "teacher", "glm4")
    result = regraft.search(teacher, tmp_path / "found", method="heads", cache=0.3, config=SMALL)
    assert result.chosen.cache_ratio <= 0.3 and result.decode_speedup > 0
    overlay = Overlay.read(tmp_path / "found" / "overlay")
    assert [layer.cache.label for layer in overlay.layers.values()] == result.chosen.layers
