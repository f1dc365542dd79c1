"""Turn a trained attention model into a faster hybrid that still answers like the original."""
