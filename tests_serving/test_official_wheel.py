"""A hybrid in vLLM's official wheel, with no kernels but ours. `make test` runs this file."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import regraft.model  # noqa: F401
from regraft.errors import UserError
from regraft.execution.weights import load_model
from regraft.surgery.blueprint import open_model
from regraft.vllm.pool_plan import pool_plan
from tests.exporters.hybrids import GDN, SINKS, save_hybrid
from tests.tiny_stock import tiny_stock
from tests_serving.engines import core_of, counter, engine, engine_config, plain_replies, replies, tokens_of
from tests_serving.hybrids import LIMITS, SIZES, Hybrid
from tests_serving.scheduling import most_admitted, random_prompts
from tests_serving.scores import assert_ours, random_prompt

# Shorter than the sinks and than a block; one past a block; past every lifetime; and past a step of prefix caching.
PROMPTS = [random_prompt(length, seed=length) for length in (1, 3, 17, 130, 600)]
KV_BYTES, CHUNK, TEACHERS_TOKEN_BYTES = 2 * 2**20, 700, 1024


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return Hybrid.of(tmp_path_factory.mktemp("hybrid"), tiny_stock("llama", **SIZES))


@pytest.fixture(scope="module")
def out(hybrid):
    return hybrid.in_our_class()


class TestServing:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(out):
        with engine(out, dtype="float32", kv_cache_memory_bytes=KV_BYTES, max_num_batched_tokens=CHUNK) as llm:
            yield llm

    @pytest.fixture(scope="class")
    @staticmethod
    def plain(llm):
        return plain_replies(llm, PROMPTS)

    def test_the_teachers_own_class_gives_what_transformers_does(self, hybrid, llm, plain):
        assert llm.apply_model(lambda model: type(model).__module__)[0].startswith("vllm.")
        hybrid.assert_gave(plain)

    def test_chunks_beside_decoding_give_the_plain_tokens(self, llm, plain):
        assert sum(map(len, PROMPTS)) > CHUNK
        assert tokens_of(replies(llm, PROMPTS)) == tokens_of(plain)

    def test_the_second_request_with_a_prefix_shares_it_in_steps_of_128(self, llm):
        prompts = [PROMPTS[-1], *(PROMPTS[-1][:shared] + random_prompt(9, shared) for shared in (127, 300, 600))]
        warm = [replies(llm, [prompt], salt="shared")[0] for prompt in prompts]
        assert [reply.cached for reply in warm] == [0, 0, 256, 512]
        assert tokens_of(warm) == tokens_of(plain_replies(llm, prompts))

    def test_a_prefix_is_shared_in_the_step_that_reads_it(self, llm):
        prompts = [random_prompt(270, seed=0) + random_prompt(5, seed) for seed in range(3)]
        together = replies(llm, prompts, salt="together")
        assert [reply.cached for reply in together] == [0, 256, 256]
        assert tokens_of(together) == tokens_of(plain_replies(llm, prompts))

    def test_spare_windows_do_not_push_prompts_out_of_the_prefix_cache(self, llm):
        """The teacher's cache of these prompts would be more than the whole pool."""
        prompts = [random_prompt(600, seed) for seed in range(6)]
        assert 6 * 600 * TEACHERS_TOKEN_BYTES > KV_BYTES
        first, again = ([replies(llm, [prompt], 2, salt="kept")[0] for prompt in prompts] for _ in range(2))
        assert [reply.cached for reply in again] == [512] * 6
        assert tokens_of(again) == tokens_of(first)

    def test_preempted_requests_give_the_plain_tokens(self, hybrid, llm):
        prompts = [random_prompt(length, seed=length) for length in range(100, 160, 2)]
        crowded = replies(llm, prompts, 70)
        assert counter(llm, "num_preemptions") > 0
        assert tokens_of(crowded[-6:]) == tokens_of(plain_replies(llm, prompts[-6:], 70))
        hybrid.assert_gave(crowded[::6])

    def test_no_norm_may_quantise_what_the_scorer_reads(self, llm):
        from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key

        (projection,) = llm.apply_model(lambda model: model.model.layers[0].self_attn.qkv_proj)
        with mock.patch.object(projection, "_input_quant_key", "a GPU's 8-bit kernel", create=True):
            assert get_input_quant_key(projection) is None

    @pytest.mark.parametrize("in_place", [True, False])
    def test_the_pool_is_bound_again_after_warm_up(self, llm, plain, in_place):
        """As on CUDA, where each layer then has a storage of its own, and the pool has fewer blocks."""
        from vllm.v1.worker import extensible_kv_cache as extensible
        from vllm.v1.worker.gpu.attn_utils import bind_kv_caches
        from vllm.v1.worker.utils import allocate_kv_cache

        config, runner = llm.llm_engine.vllm_config, core_of(llm).model_executor.driver_worker.model_runner
        final, layout = runner.kv_cache_config, config.cache_config.get_resolved_kv_cache_layout()
        with mock.patch.object(extensible, "ExtensibleTensor", HostMemory):
            pool = extensible.ExtensibleKVCache(final, runner.device, layout)
        layers = config.compilation_config.static_forward_context
        bind_kv_caches(allocate_kv_cache(final, runner.device, layout, allocate=pool.allocate), layers, final, config)
        llm.reset_prefix_cache()
        plain_replies(llm, PROMPTS[:1], 2)
        if not in_place:
            pool.buffer.move()
        pool.commit(final.num_blocks)
        final = replace(final, kv_cache_tensors=pool.committed_kv_cache_tensors(final, layout, final.num_blocks))
        bind_kv_caches(pool.committed_views(final, layout), layers, final, config)
        assert tokens_of(replies(llm, PROMPTS)) == tokens_of(plain)
        assert (pool.buffer.full_view() != 255).any()

    @pytest.mark.parametrize("length", [100, 1000])
    def test_the_plan_counts_what_the_scheduler_admits(self, llm, out, length):
        planned = pool_plan(open_model(out).architecture.mixers, 4).admitted(KV_BYTES, length, CHUNK)
        assert most_admitted(llm, random_prompts(itertools.repeat(length))) == pytest.approx(planned, rel=0.15)


def test_the_asynchronous_scheduler_of_a_gpu_gives_the_same_replies(hybrid, out, monkeypatch):
    """It frees and gives out the pages of a step before the step before it has run."""
    monkeypatch.setenv("WHEEL_ON_CPU_ASYNC", "1")
    crowd = [random_prompt(length, seed=length) for length in range(100, 160, 2)]
    with engine(out, dtype="float32", kv_cache_memory_bytes=KV_BYTES, max_num_batched_tokens=CHUNK // 2) as llm:
        assert type(core_of(llm).scheduler).__name__ == "AsyncScheduler"
        found = replies(llm, PROMPTS, salt="shared") + replies(llm, PROMPTS[-1:], salt="shared")
        crowded = replies(llm, crowd, 70)
        assert found[-1].cached == 512 and counter(llm, "num_preemptions") > 0
    hybrid.assert_gave(found + crowded[::6] + crowded[-3:])


def test_our_own_class_serves_sinks_states_and_groups_of_heads(tmp_path):
    cache = {
        "cache": {
            "block": 16,
            "lifetimes": [16, 32, None],
            "heads": [{"kept": [9, 5, 2], "key_bits": 8, "value_bits": 8}],
        }
    }
    groups = [{"0": GDN, "1": cache}, {"1": {"window_size": 30, "sink_logit": True}}]
    mixers = [SINKS, *({"type": "per_head", "kv_heads": each} for each in groups)]
    folder = save_hybrid(tmp_path / "hybrid", mixers, head_dim=32)
    with engine(folder, dtype="float32", max_num_batched_tokens=256) as llm:
        found = replies(llm, PROMPTS, salt="shared") + replies(llm, PROMPTS[-1:], salt="shared")
        assert not block_zero_after_a_dummy_run(llm).any()
    assert_ours(load_model(folder, dtype=torch.float32), found, "float32", LIMITS)
    assert found[-1].cached == 512


def block_zero_after_a_dummy_run(llm):
    """On CUDA, vLLM makes such runs after it has cleared that block. Their requests have lengths, and no pages."""
    from regraft.vllm.slabs import Slab
    from regraft.vllm.states import Pages

    core_of(llm).model_executor.driver_worker.model_runner._dummy_run(256, randomize_inputs=True)
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    pools = [layer.kv_cache for layer in layers if isinstance(layer, Slab)]
    pools += [pool for layer in layers if isinstance(layer, Pages) for pool in layer.kv_cache]
    return torch.cat([pool[0].flatten().float() for pool in pools])


class HostMemory:
    """Stands for the device memory that vLLM reserves, and commits later. Free memory holds NaN."""

    physical_bytes = 0

    def __init__(self, size, segment_capacities, **options):
        self.size, self.starts = size, [0, *itertools.accumulate(segment_capacities)]
        self.move()

    def move(self):
        self.memory = torch.full((self.size,), 255, dtype=torch.uint8)

    def full_view(self):
        return self.memory

    def resize_segments_(self, sizes, zero_new):
        self.sizes = sizes

    def segment_view(self, index):
        return torch.frombuffer(
            self.memory.numpy(), dtype=torch.uint8, offset=self.starts[index], count=self.sizes[index]
        )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ({"disable_hybrid_kv_cache_manager": True}, "--disable-hybrid-kv-cache-manager"),
        ({"kv_offloading_size": 1}, "--kv-offloading-size"),
        ({"dtype": "float16"}, "float16"),
        ({"load_format": "model_share"}, "--load-format model_share"),
    ],
)
def test_a_setting_that_is_not_supported_is_refused_by_name(hybrid, options, named):
    with pytest.raises((UserError, ValueError), match=f"cannot serve .*{named}"):
        engine_config(hybrid.teacher, **hybrid.option, **options)


def test_a_draft_model_is_refused_by_name(hybrid, out):
    speculation = {"method": "draft_model", "model": str(hybrid.teacher), "num_speculative_tokens": 2}
    with pytest.raises((UserError, ValueError), match="speculative decoding by 'draft_model'"):
        engine_config(out, speculative_config=speculation)


def test_lora_is_refused_for_our_own_class(tmp_path):
    with pytest.raises((UserError, ValueError), match="--enable-lora"):
        engine_config(save_hybrid(tmp_path / "windows", [SINKS]), enable_lora=True)


def test_an_overlay_is_refused_on_any_model_but_its_teacher(hybrid, out, tmp_path):
    deeper = Hybrid.of(tmp_path, tiny_stock("llama", **SIZES | {"num_hidden_layers": 3}))
    with pytest.raises((UserError, ValueError), match=r"with layers 2, and .* has 3"):
        engine_config(deeper.teacher, **hybrid.option)
    with pytest.raises((UserError, ValueError), match="is a hybrid already"):
        engine_config(out, **hybrid.option)


def test_an_overlay_goes_only_on_a_model_with_its_teachers_window(tmp_path):
    teacher = tiny_stock("mistral", **SIZES | {"sliding_window": 200})
    hybrid = Hybrid.of(tmp_path, teacher, layers=[0, 1], lifetimes=(16, 96, 176))
    with engine(hybrid.teacher, dtype="float32", **hybrid.option) as llm:
        hybrid.assert_gave(replies(llm, PROMPTS))
    without = {"hf_overrides": hybrid.option["hf_overrides"] | {"sliding_window": None}}
    with pytest.raises(UserError, match=r"window of 200, and that of .* is None"), engine(hybrid.teacher, **without):
        pass


def test_transformers_still_loads_our_class_in_a_program_that_serves_it(hybrid, out):
    assert engine_config(out).model_config.hf_config.model_type == "llama"
    tokens = torch.tensor(PROMPTS[2:3])
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(out)(tokens).logits, hybrid.model(tokens).logits, atol=0.01, rtol=0
    )


def test_a_teacher_never_takes_a_hybrids_compiled_graph(hybrid):
    teacher, overlaid = engine_config(hybrid.teacher), engine_config(hybrid.teacher, **hybrid.option)
    assert teacher.model_config.compile_factors() != overlaid.model_config.compile_factors()
