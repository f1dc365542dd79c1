"""What a user would do instead of a retrofit: serve the teacher with vLLM's `--kv-cache-dtype`."""

from typing import NamedTuple


class CacheFlag(NamedTuple):
    name: str
    """The value of `--kv-cache-dtype`."""
    bits: int
    scale_bytes: int
    """Stored beside each key, and beside each value."""

    @property
    def title(self) -> str:
        return f"{self.bits}-bit cache"

    @property
    def option(self) -> str:
        return f"--kv-cache-dtype {self.name}"

    def head_bytes(self, head_size: int) -> int:
        """Return the size of one token's key and value in one KV head."""
        return 2 * (head_size * self.bits // 8 + self.scale_bytes)


FP8 = CacheFlag("fp8", 8, 0)  # one scale serves a whole layer
INT4 = CacheFlag("int4_per_token_head", 4, 4)  # a float32 scale, whose last four bits hold the zero point
FLAGS = (FP8, INT4)
