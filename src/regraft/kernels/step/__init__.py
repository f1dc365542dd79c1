"""Kernels for one token a row on the CPU. Each adds its work to a `Program` and returns where the result will be."""

from regraft.kernels.step.attention import attend, rotate
from regraft.kernels.step.dense import Formula, combine, linear, repeat, rms_norm, scale
from regraft.kernels.step.program import Program, Unfusable
from regraft.kernels.step.recurrent import causal_conv, delta_rule, linear_attention, selective_scan
