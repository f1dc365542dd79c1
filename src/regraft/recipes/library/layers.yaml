# Each layer keeps full attention, or gets a window with sinks or a recurrent mixer, whichever does the least harm for
# the speed asked. A window starts from its teacher's own weights, so little training is needed.
generated: {tokens: 8192}

steps:
  - search:
      method: auto
      mixers:  # layers are probed with the first
        - {type: attention, window_size: 256, sink_tokens: 4}
        - {type: attention, window_size: 128, sink_tokens: 4}
        - {type: attention, window_size: 512, sink_tokens: 4}
        - {type: attention, window_size: 1024, sink_tokens: 4}
        - {type: attention, window_size: 2048, sink_tokens: 4}
        - {type: gdn}
      sample: {length: 2048, texts: 0, probes: 2}
      check: {length: 2048, texts: 0, probes: 2, long_probes: 1}
      fit_tokens: 4096
    train:
      - {type: fit, tokens: 2048, length: 2048}
      - {type: distill, tokens: 12288, length: 2048, relative_rate: 5e-4, mixer_rate: 1e-4}
    long_texts: 0.7
    only_if_better: true

held_out: {tokens: 2048}
report:
  {lengths: [2048, 8000], tokens: 2048, long_texts: 1, depths: 2, key_rows: 1, replies: 8,
   long_suite: {questions: 39, synthetic_length: 2048}}
