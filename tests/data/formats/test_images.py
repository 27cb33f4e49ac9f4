import io
import pickle
import sys
import threading

import numpy as np
import pytest
from PIL import Image

from fleet.data.formats import images
from fleet.model.errors import DataError
from tests.data.formats.reading import upload, write


def encoded(image, kind="png", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def red(width=3, height=2):
    return Image.new("RGB", (width, height), (255, 0, 0))


def decode(paths, size=None, mode=None, include_paths=False):
    [block] = images.scan(paths)
    [references] = block.read(0, block.rows, None)
    return pickle.loads(pickle.dumps(images.Decode(size, mode, include_paths)))(references)


def test_images_are_stacked_only_when_their_shapes_agree():
    paths = [write("d/a.PNG", encoded(red())), write("d/sub/_DSC1.bmp", encoded(red(5, 4), "bmp"))]
    write("d/labels.csv")
    uneven = decode("d")
    assert list(uneven) == ["image"]
    assert [image.shape for image in uneven["image"]] == [(2, 3, 3), (4, 5, 3)]
    even = decode("d", size=(6, 8), mode="L", include_paths=True)
    assert (even["image"].shape, even["image"].dtype) == ((2, 6, 8), np.uint8)
    assert even["path"].tolist() == paths


def test_references_may_be_reordered_as_numpy_before_decoding():
    for shade in range(3):
        write(f"d/{shade}.png", encoded(Image.new("L", (1, 1), shade)))
    [references] = images.scan("d")[0].read(1, 3, None)
    backwards = {name: values.to_numpy(zero_copy_only=False)[::-1] for name, values in references.items()}
    assert images.Decode(None, None, False)(backwards)["image"].ravel().tolist() == [2, 1]


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode(write("a.jpg", encoded(red(), "jpeg", exif=exif)))["image"].shape == (1, 3, 2, 3)


@pytest.mark.parametrize(
    ("content", "mode", "pixel"),
    [
        (encoded(red().convert("P")), None, [255, 0, 0]),
        (encoded(red().quantize(), transparency=0), None, [255, 0, 0, 0]),
        (encoded(red().convert("CMYK"), "tiff"), None, [255, 0, 0]),
        (encoded(Image.new("1", (1, 1), 1)), None, 255),
        (encoded(Image.new("I;16", (1, 1), 0x4000)), None, 0x4000),
        (encoded(Image.new("I;16", (1, 1), 0x4000)), "RGB", [64, 64, 64]),
    ],
    ids=["palette", "transparent palette", "cmyk", "bilevel", "16 bits", "16 bits as rgb"],
)
def test_pixels_are_real_colours(content, mode, pixel):
    assert decode(write("a.png", content), size=(2, 3), mode=mode)["image"][0, 0, 0].tolist() == pixel


@pytest.mark.parametrize("content", [b"", b"<html>", encoded(Image.effect_noise((64, 64), 50))[:900]], ids=len)
def test_a_damaged_image_passes_the_scan_and_is_named_when_decoded(content):
    assert images.scan(write("bad.png", content))[0].rows == 1
    with pytest.raises(DataError, match=r"cannot decode the image .*bad.png|bad.png is a web page"):
        decode("bad.png")


def test_bad_arguments_and_a_missing_pillow_are_explained(monkeypatch):
    with pytest.raises(DataError, match="height, width"):
        images.Decode(224, None, False)
    with pytest.raises(DataError, match="RGB"):
        images.Decode(None, "rgb", False)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(DataError, match="pip install pillow"):
        images.Decode(None, None, False)


def test_images_on_s3_are_fetched_side_by_side(s3_server, proxy):
    prefix, together = s3_server.prefix(), threading.Barrier(3, timeout=20)
    for shade in range(3):
        upload(s3_server, f"{prefix}/{shade}.png", encoded(Image.new("L", (1, 1), shade)))

    def rule(method, path):
        if path.endswith(".png"):
            together.wait()

    proxy.rule = rule
    assert decode(prefix)["image"].ravel().tolist() == [0, 1, 2]
