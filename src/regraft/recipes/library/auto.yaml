# The default. Each KV head gets a compressed cache, with whichever counts and bits do the least harm for their bytes.
# No weight of the teacher changes, so the training runs only under a --tokens above this recipe's own budget.
# With --layers, --mixer or a stock --target, whole layers get windows instead, and those are always trained.
generated: {tokens: 4096}

steps:
  - search: {method: heads}
    train:
      - {type: distill, tokens: 6144, length: 3072, relative_rate: 5e-4, mixer_rate: 2e-5, losses: {forward_kl: 1}}
    long_texts: 0.9
    only_if_better: true  # on the search's held-out texts, which are as long as the context

held_out: {tokens: 0}  # the data's own rows would fit inside the windows
report:
  {lengths: [2048], tokens: 2048, long_texts: 1, depths: 2, key_rows: 1, replies: 8,
   long_suite: {lengths: [8000], shorter: true, questions: 155, synthetic_length: 0}}
