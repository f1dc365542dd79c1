# For --target transformers and --target gguf, whose classes have one size of window and no sink tokens. Each layer
# keeps full attention or gets that window, with sink logits in place of the tokens that it has dropped.
generated: {tokens: 4096}

steps:
  - search:
      method: auto
      mixers:  # layers are probed with the first
        - {type: attention, window_size: 512, sink_logit: true}
        - {type: attention, window_size: 256, sink_logit: true}
        - {type: attention, window_size: 1024, sink_logit: true}
      sample: {length: 3072, texts: 0, probes: 1}
      check: {length: 2048, texts: 1, probes: 1, long_probes: 1}
      fit_tokens: 9216
    train:
      - {type: align, tokens: 24576, length: 3072, refit_tokens: 0, first_tokens: 0}
      - {type: distill, tokens: 12288, length: 3072, relative_rate: 5e-4, mixer_rate: 2e-5, losses: {forward_kl: 1}}
    long_texts: 0.7
    only_if_better: true

held_out: {tokens: 0}  # the data's own rows would fit inside the windows
report:
  {lengths: [2048], tokens: 2048, long_texts: 1, depths: 2, key_rows: 1, replies: 8,
   long_suite: {lengths: [8000], questions: 39, synthetic_length: 2048}}
