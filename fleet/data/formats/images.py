"""Image files. Blocks hold only references, so that shuffling moves no pixels and skipping decodes none."""

import importlib.util
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fleet.data.blocks import Block, Columns, Paths
from fleet.data.formats.columns import PATH, select
from fleet.data.formats.files import File, map_files, refuse_non_data
from fleet.data.formats.listing import Extensions, FileFormat, find
from fleet.data.formats.slices import fingerprint
from fleet.model.errors import DataError
from fleet.system import versions

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMAT = FileFormat(
    "image",
    ("png", "jpg", "jpeg", "jfif", "bmp", "gif", "tif", "tiff", "webp", "ppm", "pgm"),
    bare_names="",
    compressed=False,
    similar_names=r".*\.(avif|hei[cf]|jp2|jpe|jxl|pbm|tga|svg|psd|dcm|dng|cr2|nef|arw|exr)",
)
_BLOCK_FILES = 256
_REFERENCE = {PATH: pa.string(), "size": pa.int64(), "version": pa.string()}


@dataclass(frozen=True)
class References:
    """A block with a row for each image file."""

    files: tuple[File, ...]

    @property
    def rows(self) -> int:
        return len(self.files)

    @property
    def size(self) -> int:
        return sum(len(file.url) + len(file.version) + 16 for file in self.files)

    @property
    def identity(self) -> str:
        return fingerprint("images", self.files)

    def read(self, start: int, stop: int, names: Sequence[str] | None) -> Iterator[Columns]:
        names = select(names, list(_REFERENCE), "a list of images")
        if rows := [(file.url, file.size, file.version) for file in self.files[start:stop]]:
            values = dict(zip(_REFERENCE, zip(*rows, strict=True), strict=True))
            yield {name: pa.array(values[name], _REFERENCE[name]) for name in names}


def scan(paths: Paths, *, file_extensions: Extensions = None) -> list[Block]:
    files = [file for file, _ in find(paths, _FORMAT, file_extensions)]
    return [References(tuple(files[start : start + _BLOCK_FILES])) for start in range(0, len(files), _BLOCK_FILES)]


@dataclass(frozen=True)
class Decode:
    """Turns rows of references into rows of pixels."""

    size: tuple[int, int] | None = None
    """Height and width."""
    mode: str | None = None
    include_paths: bool = False

    def __post_init__(self) -> None:
        _require_pillow()
        from PIL import Image

        size: Any = self.size
        if size is not None:
            pair = isinstance(size, Sequence) and len(size) == 2
            if not pair or not all(isinstance(side, int | np.integer) and side > 0 for side in size):
                raise DataError(f"size should be (height, width), two positive integers, not {size!r}")
        if self.mode is not None and self.mode not in Image.MODES:
            raise DataError(f"mode should be one of Pillow's ({', '.join(Image.MODES)}), not {self.mode!r}")

    def __call__(self, columns: Columns) -> Columns:
        _require_pillow()
        files = [File(*row) for row in zip(*(columns[name].tolist() for name in _REFERENCE), strict=True)]
        images = map_files(self._load, files)
        if len({(image.shape, image.dtype) for image in images}) == 1:
            pixels = np.stack(images)
        else:
            pixels = np.empty(len(images), object)
            for row, image in enumerate(images):
                pixels[row] = image.copy()  # Pillow's are read-only.
        return {"image": pixels, PATH: columns[PATH]} if self.include_paths else {"image": pixels}

    def _load(self, file: File) -> np.ndarray[Any, Any]:
        from PIL import Image, ImageOps, UnidentifiedImageError

        data = file.read(0, file.size)
        try:
            image: Image.Image = Image.open(io.BytesIO(data))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            image = self._converted(image)
            if self.size is not None:
                image = image.resize((self.size[1], self.size[0]), Image.Resampling.BILINEAR)
            return np.asarray(image)
        except Exception as error:  # Pillow's decoders raise nearly anything for damaged input.
            refuse_non_data(file.url, data)
            cause = "it is in no format that Pillow knows" if isinstance(error, UnidentifiedImageError) else error
            raise DataError(f"cannot decode the image {file.url}: {cause}; replace or remove it") from None

    def _converted(self, image: "Image") -> "Image":
        from PIL import Image

        if image.mode in ("P", "PA", "CMYK", "YCbCr", "1") and image.mode != self.mode:
            transparent = image.mode == "PA" or "transparency" in image.info
            image = image.convert("L" if image.mode == "1" else "RGBA" if transparent else "RGB")
        if image.mode.startswith("I;16"):
            values = np.asarray(image).astype(np.uint16)
            # Pillow would clip 16 bits to 8, which turns nearly every pixel white.
            narrow = self.mode is not None and self.mode[0] not in "IF"
            image = Image.fromarray((values >> 8).astype(np.uint8) if narrow else values)
        return image if self.mode in (None, image.mode) else image.convert(self.mode)


def _require_pillow() -> None:
    if importlib.util.find_spec("PIL") is None:
        raise DataError("reading images needs Pillow, here and on every node: pip install pillow")
    versions.require("pillow", importlib.import_module("PIL").__version__)
