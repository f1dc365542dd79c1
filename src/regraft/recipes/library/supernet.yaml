# Give every layer several mixers, train them all at once, search the placements, and extract the best (after Super
# Apriel). The supernet is kept under steps/, so `regraft search` can draw hybrids of other speeds from it.
steps:
  - convert:
      decoder:
        block:
          mixer:
            type: stochastic
            main_mixer_name: attention
            mixers:
              attention: {type: attention}
              window: {type: attention, window_size: 256, sink_tokens: 4}
              gdn: {type: gdn}
    train:
      - {type: fit, tokens: 8192}
      - {type: align, tokens: 49152, length: 1024, batch_tokens: 1024}
      - {type: distill, tokens: 32768, relative_rate: 5e-4, mixer_rate: 1e-4, placements: {strategy: full_layout}}
    long_texts: 0.3
    keep: true

  - search:
      method: supernet
      placements: 96
      sample: {length: 1024, texts: 1, probes: 1}
      check: {length: 2048, texts: 1, probes: 2}

report:
  {lengths: [2048], tokens: 4096, long_texts: 1, depths: 5, key_rows: 1, replies: 8,
   long_suite: {shorter: true, questions: 155, synthetic_length: 0}}
