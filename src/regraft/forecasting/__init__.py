"""Forecasts from configs alone: how one hybrid would serve a workload, and what a run that makes it would cost."""
