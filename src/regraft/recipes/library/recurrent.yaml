# The default for --mixer gdn, kda and mamba. The layers that the model misses least are converted, and each new mixer
# is brought close to its teacher cheaply before the whole model is distilled.
generated: {tokens: 49152, share: 0.45}

steps:
  - search:
      method: loo
      mixers: [{type: gdn}]
    train:
      - {type: fit, tokens: 8192}
      - {type: align, tokens: 98304}
      - {type: distill, tokens: 65536}

report: {lengths: [2048], tokens: 4096, long_texts: 1, depths: 5, key_rows: 1, replies: 8}
