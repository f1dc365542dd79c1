# The recipe apriel-h1 as it was published: new Mamba layers go from MIL straight to distillation. That took the
# original over a hundred billion tokens, and fails on a small budget. Set --tokens to what you can afford.
steps:
  # Half of the layers, chosen by leaving each one out, start from MIL and are distilled by reverse KL.
  - search: {method: loo, whole_layers: true, mixers: [{type: mamba}]}
    up_to: 0.5
    train: [{type: distill, tokens: 131072, relative_rate: 2.5e-3, mixer_rate: 5e-4}]
    keep: true

  # Past half, layers interact too much for that, so each one left is tried as Mamba for 100 steps (MMR).
  - &mmr
    search: {method: mmr, steps: 100, mixers: [{type: mamba}], sample: {texts: 1, probes: 1}}
    up_to: 0.54
    train: [{type: distill, tokens: 65536, relative_rate: 2.5e-3, mixer_rate: 5e-4}]
    keep: true
  - {<<: *mmr, up_to: 0.6}
  - {<<: *mmr, up_to: 0.68}
  - {<<: *mmr, up_to: 0.74}
  - {<<: *mmr, up_to: null}

  - train: [{type: sft, tokens: 32768}]

report:
  {lengths: [2048], tokens: 4096, long_texts: 1, depths: 5, key_rows: 1, replies: 8,
   long_suite: {shorter: true, questions: 155, synthetic_length: 0}}
