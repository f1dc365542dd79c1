"""A step on pages in Triton.

A row is one query head of one token. A program that attends has a tile of one request's rows for one KV head, so the
heads that share keys read them once. Where there are few tiles, the keys are split among programs, and each leaves a
part of the softmax: its normalised output, and the log of its sum of weights.
"""
