"""The bookkeeping that vLLM's model runner for CPUs has in C++, as its Triton kernels for GPUs do it. Greedy only."""

import numpy as np
import torch

__all__ = [
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "gather_block_table_cpu",
    "gumbel_sample_cpu",
    "post_update_cpu",
    "prepare_mrope_positions_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def _requests(slots, edges):
    """Each request's slot in the runner's tables, and its first token and its end in the packed batch."""
    return zip(slots.tolist(), edges[:-1].tolist(), edges[1:].tolist(), strict=False)


def gather_block_table_cpu(table, output, slots, counts, padded_requests):
    output.numpy()[: len(slots)] = table.numpy()[slots.numpy()]


def compute_slot_mapping_cpu(table, mapping, slots, edges, positions, block_size, is_enabled, pad):
    mapping.numpy()[:] = pad
    if is_enabled:
        owners = np.repeat(slots.numpy(), np.diff(edges.numpy()[: len(slots) + 1]))
        blocks, offsets = np.divmod(positions.numpy()[: len(owners)], block_size)
        mapping.numpy()[: len(owners)] = table.numpy()[owners, blocks].astype(np.int64) * block_size + offsets


def prepare_prefill_inputs_cpu(inputs, next_tokens, slots, edges, tokens, prompt_lengths, computed):
    for slot, start, stop in _requests(slots, edges):
        if (past := int(computed[slot])) < prompt_lengths[slot]:
            inputs[start:stop] = tokens[slot, past : past + stop - start]


def prepare_pos_seq_lens_cpu(slots, edges, computed, positions, lengths):
    starts, past = edges.numpy()[: len(slots) + 1], computed.numpy()[slots.numpy()]
    lengths.zero_().numpy()[: len(slots)] = past + np.diff(starts)
    positions.numpy()[: starts[-1]] = np.arange(starts[-1]) + np.repeat(past - starts[:-1], np.diff(starts))


def prepare_mrope_positions_cpu(positions, of_prompts, shifts, slots, edges, prompt_lengths, computed):
    for slot, start, stop in _requests(slots, edges):
        indices = computed[slot] + torch.arange(stop - start)
        is_prompt = computed[slot] < prompt_lengths[slot]
        own = of_prompts.view(len(shifts), len(positions), -1)[slot]
        positions[:, start:stop] = own[:, indices] if is_prompt else indices + shifts[slot]


def combine_sampled_and_draft_tokens_cpu(inputs, slots, sampled, edges, lengths, prompt_lengths, *drafts):
    last = edges[1 : len(slots) + 1].long() - 1
    decodes = lengths[: len(slots)] > prompt_lengths[slots]
    inputs[last[decodes]] = sampled[slots[decodes]].flatten().to(inputs.dtype)
    return last


def gumbel_sample_cpu(logits, slots, temperatures, *random):
    if temperatures[slots].any():
        raise NotImplementedError("This stand-in for vLLM's sampler takes only a temperature of 0.")
    return logits.argmax(-1)


def post_update_cpu(slots, computed, last, counts, sampled, sampled_counts, rejected, edges, tokens, totals):
    slots, has_sampled = slots.numpy(), sampled_counts.numpy()[: len(slots)] > 0
    computed.numpy()[slots] += np.diff(edges.numpy()[: len(slots) + 1])
    slots, new = slots[has_sampled], sampled.numpy()[has_sampled, 0]
    last.numpy().reshape(-1)[slots] = tokens.numpy()[slots, totals.numpy()[slots]] = new
    totals.numpy()[slots] += 1
    if counts is not None:
        counts.numpy()[slots, new] += 1
