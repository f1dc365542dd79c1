# Train every mixer of a supernet, so that one checkpoint serves any placement.
#
#   regraft convert TEACHER supernet -s examples/surgery/supernet.yaml
#   regraft distill supernet OUT --teacher TEACHER --config examples/training/supernet.yaml
stages:
  # Both train all the new mixers of every layer from one pass of the teacher, with no sampling.
  - {type: fit, tokens: 16_384}
  - {type: align, tokens: 65_536, length: 1024, batch_tokens: 1024}

  - type: distill
    tokens: 131_072
    losses: {reverse_kl: 1, activations: 0.01}
    placements:
      strategy: full_layout  # draw how many layers each mixer gets, then which
      named: {gdn: 0.1}      # one step in ten runs GDN in every layer
