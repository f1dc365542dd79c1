"""Each method takes a `Workshop` and returns its `Findings`."""

from regraft.selection.methods.auto import auto
from regraft.selection.methods.findings import Findings
from regraft.selection.methods.rankings import leave_one_out, mmr, uniform, window
from regraft.selection.methods.supernet import supernet

METHODS = {"auto": auto, "loo": leave_one_out, "mmr": mmr, "window": window, "supernet": supernet, "uniform": uniform}

__all__ = ["METHODS", "Findings"]
