"""Each kernel's tiles, warps and registers. They were timed on an H100, for heads of 128 in 16 bits.

All fit in the 99 KB of shared memory that a consumer card gives one program. A cap on the registers lets more programs
share a multiprocessor. With eight warps, Triton 3.6 miscompiles a product that is only 16 wide for an H100.
"""

from typing import Any, NamedTuple

Options = dict[str, Any]


class Sizes(NamedTuple):
    width: int
    """The head size, padded."""
    narrow: bool
    """Whether the model's numbers have 16 bits."""

    @property
    def _row_bytes(self) -> int:
        return self.width * (2 if self.narrow else 4)

    @property
    def _chunk(self) -> int:
        """Rows or columns of a transform at a time."""
        return 32 if self.width <= 128 else 16

    @property
    def _prompt_rows(self) -> int:
        return max(16, min(64, (32768 if self.narrow else 16384) // self._row_bytes))

    @property
    def _keys(self) -> int:
        return 32 if self._row_bytes <= 512 else 16

    @property
    def _precision(self) -> str:
        return "tf32" if self.narrow else "ieee"

    def _registers(self, most: int) -> Options:
        """Wider heads need all that there are."""
        return {"maxnreg": most} if self.narrow and self.width <= 128 else {}

    def seal(self) -> Options:
        return {"CHUNK": self._chunk, "PRECISION": "tf32x3" if self.narrow else "ieee", **self._registers(168)}

    def exact(self, decoding: bool) -> Options:
        return {
            "ROWS": 8 if decoding else self._prompt_rows,
            "TILE": self._keys,
            "CHUNK": self._chunk,
            "PRECISION": self._precision,
            "num_stages": 3 if decoding and self._row_bytes <= 256 else 1,
        }

    def pages(self, decoding: bool) -> Options:
        if not decoding:
            return {"ROWS": self._prompt_rows, "TILE": self._keys, "MEANS": 16, **self._registers(168)}
        # A lone warp keeps the unpacked codes in its registers, and waits for no other.
        return {"ROWS": 8, "TILE": 16, "MEANS": 4, "num_warps": 1 if self.narrow else 4, **self._registers(128)}

    def restore(self) -> Options:
        return {"TILE": self._keys, "CHUNK": self._chunk, "PRECISION": self._precision}

    def restored(self) -> Options:
        if self.narrow and self.width <= 128:
            return {"ROWS": 128, "TILE": 64, "num_warps": 8, "num_stages": 2, "maxnreg": 128}
        tile = max(16, min(64, 16384 // self._row_bytes))
        return {"ROWS": self._prompt_rows, "TILE": tile, "num_stages": 2 if self._row_bytes <= 512 else 1}

    def merge(self, splits: int, rows: int) -> Options:
        """For a step's `rows` of one KV head. Where they are few, programs share out the channels."""
        parts = 16 if splits > 8 else 4 if splits > 1 else 1
        return {
            "PARTS": parts,
            "ROWS": min(32, 16384 // (parts * self.width), 8192 // self.width),
            "CHUNK": min(self.width if rows > 32 else 32, 16384 // self.width),
            "PRECISION": self._precision,
        }
