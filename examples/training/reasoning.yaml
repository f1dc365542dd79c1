# The whole pipeline for a large reasoning model, from the first fit to fine-tuning. Sizes and rates are modelled on
# published recipes for 8B to 15B teachers; this file has not been run at that scale.
#
#   torchrun --nproc-per-node 8 -m regraft distill STUDENT OUT --teacher TEACHER --config examples/training/reasoning.yaml
data:
  - {path: data/reasoning_traces.jsonl, weight: 3}
  - {path: data/long_documents, weight: 1}
generated: {share: 0}

stages:
  # Trains the new mixers' gates and output projections; freezes the rest.
  - {type: fit, tokens: 1_048_576, length: 2048, batch_tokens: 131_072}

  # Trains the new mixers; freezes the rest.
  - {type: align, tokens: 100_000_000, length: 2048, batch_tokens: 131_072, rate_scale: 0.1, warmup: 0.05,
     refit_tokens: 1_048_576}

  # Trains everything, the mixers faster.
  - type: distill
    tokens: 600_000_000
    length: 4096
    batch_tokens: 262_144
    train: [all]
    losses: {reverse_kl: 1}
    mixer_rate: 1e-4
    rate: 7e-6
    decay: constant

  # The student learns to recover from its own mistakes.
  - {type: on_policy, tokens: 100_000_000, length: 4096, batch_tokens: 262_144, train: [all], mixer_rate: 2e-5, rate: 2e-6}

  # No teacher. Freezes the attention that was kept, and the embeddings.
  - type: sft
    tokens: 100_000_000
    length: 16_384
    batch_tokens: 1_048_576
    data: [data/reasoning_traces.jsonl]
    train: [new_mixers, mlps, norms]
    decay: cosine

held_out: {tokens: 1_048_576, every: 100}
dtype: bfloat16
hardware: {micro_batch_tokens: 4096, activation_checkpointing: true, save_minutes: 30}
