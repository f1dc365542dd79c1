# Give every layer five mixers. Training samples one a layer for each pass; otherwise the main one runs, so the
# converted model still answers exactly like its source.
#
#   regraft convert SOURCE OUT -s examples/surgery/supernet.yaml
decoder:
  block:
    mixer:
      type: stochastic
      main_mixer_name: attention
      sampling_strategy: weighted
      sampling_weights: {attention: 0.5}  # the others count 1: they have more to learn
      mixers:
        attention: {type: attention}
        window: {type: attention, window_size: 256, sink_tokens: 4}
        gdn: {type: gdn}
        kda: {type: kda}
        mamba: {type: mamba}
