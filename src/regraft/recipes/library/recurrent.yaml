# The default for a recurrent --mixer. The mixer is fitted everywhere, and replaces the attention that it imitates
# best, so the few heads that retrieve keep theirs. It is then aligned, and the whole model is distilled.
# The search takes single KV heads, but whole layers under --layers, --speedup or a stock --target.
generated: {tokens: 32768, share: 0.45}

steps:
  - search:
      method: heads
      mixers: [{type: gdn}]
      sample: {length: 1024, texts: 4, probes: 2, long_probes: 1}
      check: {length: 2048, texts: 1, probes: 1}
      fit_tokens: 4096
      align_tokens: 24576
    train:
      - {type: fit, tokens: 8192}
      - {type: align, tokens: 98304, epochs: 4}
      - {type: distill, tokens: 49152, hold: 0.3, relative_rate: 5e-4, mixer_rate: 5e-5, losses: {forward_kl: 1}}

report:
  {lengths: [2048], tokens: 2048, long_texts: 1, depths: 2, key_rows: 1, replies: 8,
   long_suite: {lengths: [8000], shorter: true, questions: 155, synthetic_length: 0}}
