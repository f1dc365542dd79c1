"""The colours that the page and its plots share."""

from dataclasses import dataclass

from matplotlib.colors import LinearSegmentedColormap, to_hex, to_rgb

INK = "#1b2430"
MUTED = "#5f6b7a"
RULE = "#e2e6eb"
WASH = "#f5f7f9"
HYBRID = "#0b7a75"
TEACHER = "#8792a1"
BASELINE = "#c2571a"

ATTENTION = "#27344a"
# From the shortest. Even the longest is light, so that full attention stands out.
WINDOWS = LinearSegmentedColormap.from_list("windows", ["#f1f9f7", "#b5e2db", "#35a79b"])
OTHER_MIXERS = ("#eda54a", "#a8467e", "#e3a5c4", "#b34d12", "#aebb5e")
RECALLED = LinearSegmentedColormap.from_list("recalled", ["#fbe3d3", "#a5d5cd", HYBRID])


@dataclass(frozen=True)
class Paint:
    """A background, and text that can be read on it."""

    fill: str

    @classmethod
    def along(cls, scale: LinearSegmentedColormap, share: float) -> "Paint":
        return cls(to_hex(scale(float(share))))

    @property
    def css(self) -> str:
        red, green, blue = to_rgb(self.fill)
        is_light = 0.299 * red + 0.587 * green + 0.114 * blue > 0.5
        return f"background:{self.fill};color:{INK if is_light else '#fff'}"
