# Apriel-H1's staged conversion (arXiv:2511.02651), which took 25, 27, 30, 34, 37 and then 40 of 50 layers to Mamba.
# The shares are scaled to the model's depth. A step past the aim is skipped, and with no aim the quality floor ends
# the steps. For the published depth, give four fifths of the layers as --layers. Every step's checkpoint is kept under
# steps/. Each step's new layers are fitted and aligned before they are distilled, which apriel-h1-published leaves out.
steps:
  # Half of the layers are distilled by reverse KL. Leaving each one out favours a long run of middle layers that stand
  # in for each other, so they are also ranked together, and held-out text chooses between the two.
  - search: {method: loo, whole_layers: true, mixers: [{type: mamba}], align_tokens: 8192, gate_tokens: 16384}
    up_to: 0.5
    train:
      - &fit {type: fit, tokens: 8192}
      - {type: align, tokens: 196608, epochs: 2}
      - &distill {type: distill, tokens: 49152, hold: 0.3, relative_rate: 5e-4, mixer_rate: 5e-5}
    keep: true

  # Past half, layers interact too much for that, so each one left is tried as Mamba for 100 steps (MMR).
  - &mmr
    search: {method: mmr, steps: 100, mixers: [{type: mamba}], sample: {texts: 1, probes: 1}}
    up_to: 0.54
    train: [*fit, {type: align, tokens: 98304, epochs: 2}, *distill]
    keep: true
  - {<<: *mmr, up_to: 0.6}
  - {<<: *mmr, up_to: 0.68}
  - {<<: *mmr, up_to: 0.74}
  - {<<: *mmr, up_to: null}

  # On so few tokens, fine-tuning every weight leaves more replies that never end.
  - train: [{type: sft, tokens: 16384, train: [mixers]}]

report:
  {lengths: [2048], tokens: 4096, long_texts: 1, depths: 5, key_rows: 1, replies: 8,
   long_suite: {shorter: true, questions: 155, synthetic_length: 0}}
