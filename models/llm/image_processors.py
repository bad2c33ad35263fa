"""How a model's image processor cuts an image of a given size into patches and prompt tokens.

Each kind follows the processors of some families in Transformers or vLLM, with their default
settings. `data/towers.toml` says which kind a family has.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "nearest": round,
    "up": math.ceil,
    "down": math.floor,
}
_LARGER_THAN_ANY_LIMIT = 2**15  # pixels on a side


class PatchGrid(NamedTuple):
    """So many equal views of an image, such as its tiles. Patches attend only within a view."""

    views: int
    rows: int
    columns: int


class ProcessedImage(NamedTuple):
    """What the tower and the language model each get of one image."""

    grids: tuple[PatchGrid, ...]
    tokens: int  # in the prompt, with those that mark the image's start, rows and end

    @property
    def patches(self) -> int:
        """The patches of all its views."""
        return sum(count * rows * columns for count, rows, columns in self.grids)


@dataclass(frozen=True, kw_only=True)
class ImageProcessor:
    """The part that all kinds share. Sizes are those of one side of a square."""

    patch_pixels: int
    token_patches: int  # the patches that are merged or pooled into one token
    marker_tokens: int = 2  # around each image

    def process(self, width: int, height: int) -> ProcessedImage:
        """The patches and tokens of an image of so many pixels."""
        raise NotImplementedError

    @property
    def largest(self) -> ProcessedImage:
        """A square image at the processor's limit, like the one that engines start up with."""
        return self.process(_LARGER_THAN_ANY_LIMIT, _LARGER_THAN_ANY_LIMIT)

    def _square(self, count: int, pixels: int) -> tuple[PatchGrid, int]:
        """So many square views, and their tokens together."""
        side = pixels // self.patch_pixels
        return PatchGrid(count, side, side), count * (side // self.token_patches) ** 2


@dataclass(frozen=True, kw_only=True)
class Resized(ImageProcessor):
    """An image keeps its shape, and is scaled only if its tokens would lie outside two limits."""

    least_tokens: int = 1
    most_tokens: int
    most_pixels: int = _LARGER_THAN_ANY_LIMIT  # a longer side is first scaled to this
    rounding: str = "nearest"  # of a side to whole tokens
    shrunk_rounding: str = "down"  # the same, for an image that was scaled to `most_tokens`
    row_tokens: int = 0  # that end each row

    def process(self, width: int, height: int) -> ProcessedImage:
        token_pixels = self.patch_pixels * self.token_patches

        def sides(scale: float, rounding: str) -> list[int]:
            exact = (round(scale * pixels / token_pixels, 9) for pixels in (height, width))
            return [max(_ROUNDINGS[rounding](side), 1) for side in exact]

        def scale_to(tokens: float) -> float:
            return token_pixels * math.sqrt(tokens / (width * height))

        rows, columns = sides(min(self.most_pixels / max(width, height), 1), self.rounding)
        if rows * columns < self.least_tokens:
            rows, columns = sides(scale_to(self.least_tokens), "up")
        if rows * (columns + self.row_tokens) > self.most_tokens:
            in_row_ends = self.row_tokens * math.sqrt(self.most_tokens * height / width)
            scale = scale_to(max(self.most_tokens - in_row_ends, 1))
            rows, columns = sides(scale, self.shrunk_rounding)
        grid = PatchGrid(1, rows * self.token_patches, columns * self.token_patches)
        return ProcessedImage((grid,), rows * (columns + self.row_tokens) + self.marker_tokens)


@dataclass(frozen=True, kw_only=True)
class Tiled(ImageProcessor):
    """An image is fitted into the grid of tiles that scales it least, as in Llama 4. Several
    tiles come with a thumbnail of the whole. With one tile, every image gets the same size."""

    tile_pixels: int
    most_tiles: int = 1

    def process(self, width: int, height: int) -> ProcessedImage:
        def misfit(shape: tuple[int, int]) -> tuple[bool, float, int]:
            rows, columns = shape
            scale = min(rows * self.tile_pixels / height, columns * self.tile_pixels / width)
            return scale < 1, abs(scale - 1), rows * columns

        most = self.most_tiles
        shapes = ((r, c) for r in range(1, most + 1) for c in range(1, most // r + 1))
        tiles = math.prod(min(shapes, key=misfit))
        separators = tiles if tiles > 1 else 0
        grid, tokens = self._square(1 + separators, self.tile_pixels)
        return ProcessedImage((grid,), tokens + separators + self.marker_tokens)


@dataclass(frozen=True, kw_only=True)
class Cropped(ImageProcessor):
    """A thumbnail of the whole, and for a large or long image square crops too, as in Step 3."""

    thumbnail_pixels: int
    crop_pixels: int
    most_pixels: int  # a longer side is first scaled to this

    def process(self, width: int, height: int) -> ProcessedImage:
        whole, tokens = self._square(1, self.thumbnail_pixels)
        scale = min(self.most_pixels / max(width, height), 1)
        sides = [max(int(pixels * scale), 1) for pixels in (height, width)]
        short, long = sorted(sides)
        is_small = long <= self.thumbnail_pixels
        if is_small and long <= 1.5 * short:
            return ProcessedImage((whole,), tokens + self.marker_tokens)
        window = self.crop_pixels
        if is_small or long > 4 * short:
            window = short if is_small else min(short, window)
        # What is left of a side gets a crop of its own if it is over a fifth of one.
        rows, columns = (max(side // window + (side % window > window / 5), 1) for side in sides)
        crops, crop_tokens = self._square(rows * columns, self.crop_pixels)
        markers = (1 + crops.views) * self.marker_tokens + rows - 1
        return ProcessedImage((whole, crops), tokens + crop_tokens + markers)
