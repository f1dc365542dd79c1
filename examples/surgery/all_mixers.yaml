# One mixer of each kind, repeated through the depth of the model. Sizes that are left out follow the source's heads.
#
#   regraft convert SOURCE OUT -s examples/surgery/all_mixers.yaml
decoder:
  type: pattern
  pattern: [attention, gdn, window, kda, mamba]
  blocks:
    attention: {}  # as in the source
    window:
      mixer: {type: attention, window_size: 256, sink_tokens: 4}  # the first 4 tokens stay visible
    gdn:
      mixer: {type: gdn, convolution_layer: {kernel_size: 4}}
    kda:
      mixer: {type: kda, normalization: {activation: sigmoid}}  # Kimi Linear's gate
    mamba:
      mixer: {type: mamba, d_conv: 4}
