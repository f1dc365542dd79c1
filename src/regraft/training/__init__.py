"""The trainer: closed-form fit, alignment, distillation and fine-tuning, in one process or many."""
