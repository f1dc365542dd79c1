"""Attention over a KV cache that is ranked block by block, quantised, and written once to paged streams."""

from regraft.kernels.streams.operation import attend, update
from regraft.kernels.streams.page_tables import Compressed, ExactPages, PackedBatch, PageTables
from regraft.kernels.streams.paged import PagedLayer
from regraft.kernels.streams.quantiser import Transforms
from regraft.kernels.streams.rings import StreamCache, empty_cache, record
from regraft.kernels.streams.scorer import Scorer, log_norms
