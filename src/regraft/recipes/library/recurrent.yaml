# The default for --mixer gdn, kda and mamba. The layers that the model misses least are converted, and each new mixer
# is brought close to its teacher cheaply before the whole model is distilled.
generated: {tokens: 36864, share: 0.45}

steps:
  - search:
      method: loo
      mixers: [{type: gdn}]
      fit_tokens: 4096
    train:
      - {type: fit, tokens: 8192}
      - {type: align, tokens: 81920}
      - {type: distill, tokens: 49152, hold: 0.3}

report: {lengths: [2048], tokens: 4096, long_texts: 1, depths: 4, key_rows: 1, replies: 8}
