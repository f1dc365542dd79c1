# The shape of Apriel-H1's flagship: Mamba in 30 of 50 layers, with state 16 and step rank 16. Three layers in every
# five makes the 30. Apriel-H1 chose its layers by importance, so they are not these; `regraft search` ranks yours.
#
#   regraft convert SOURCE OUT -s examples/surgery/apriel_h1.yaml
decoder:
  type: pattern
  pattern: [attention, mamba, mamba, mamba, attention]
  blocks:
    attention: {}
    mamba:
      mixer:
        type: mamba
        init: transfer  # Q → C, K → B, V → x, O → out
        state_size: 16
        dt_rank: 16
        # d_inner and d_xb follow the source: 4096 and 1024 for 32 heads of 128 in 8 groups.
