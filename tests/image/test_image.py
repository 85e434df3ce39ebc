"""Decoding against Pillow, and resizing and tiling against transformers."""

import io
import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from support import models
from support.programs import find_program


def run_image_driver(data, *arguments):
    return subprocess.run(
        [find_program("image_driver"), *map(str, arguments)], input=data, capture_output=True, timeout=60
    )


def read_segments(data, *arguments):
    """Returns the driver's output: markers as strings and images as arrays."""
    result = run_image_driver(data, *arguments)
    assert result.returncode == 0, result.stderr
    stream, segments = io.BytesIO(result.stdout), []
    while line := stream.readline().decode():
        if line.startswith("P6"):
            width, height = map(int, line.split()[1:3])
            segments.append(np.frombuffer(stream.read(3 * width * height), np.uint8).reshape(height, width, 3))
        else:
            segments.append(line.strip())
    return segments


def decode_image(data):
    return read_segments(data, "decode")[0]


def get_decode_error(data):
    result = run_image_driver(data, "decode")
    assert result.returncode == 1, result.stderr
    return result.stderr.decode()


def make_noise_image(width=45, height=31, channels=3):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, channels), np.uint8))


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def decode_with_pillow(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))


def build_png(width, height, bit_depth, color_type, rows, *, interlaced=False, extra_chunks=()):
    """Builds PNG variants that Pillow cannot write."""
    header = struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, interlaced)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks = [b"IHDR" + header, *extra_chunks, b"IDAT" + data, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


FILES = {
    "jpeg": encode_image(make_noise_image(), "JPEG"),
    "jpeg 4:4:4": encode_image(make_noise_image(), "JPEG", subsampling=0),
    "jpeg progressive": encode_image(make_noise_image(), "JPEG", progressive=True),
    "jpeg gray": encode_image(make_noise_image().convert("L"), "JPEG"),
    "jpeg cmyk": encode_image(Image.frombytes("CMYK", (45, 31), make_noise_image(channels=4).tobytes()), "JPEG"),
    "png": encode_image(make_noise_image(), "PNG"),
    "png alpha": encode_image(make_noise_image(channels=4), "PNG"),
    "png gray": encode_image(make_noise_image().convert("L"), "PNG"),
    "png gray alpha": encode_image(make_noise_image(channels=2), "PNG"),
    "png 1-bit": encode_image(make_noise_image().convert("1"), "PNG"),
    "png palette": encode_image(make_noise_image().quantize(13), "PNG"),
    "png palette tRNS": encode_image(make_noise_image().quantize(13), "PNG", transparency=bytes(range(0, 250, 25))),
    "png color tRNS": encode_image(make_noise_image(), "PNG", transparency=make_noise_image().getpixel((3, 4))),
    "webp lossy": encode_image(make_noise_image(), "WEBP"),
    "webp lossless alpha": encode_image(make_noise_image(channels=4), "WEBP", lossless=True),
    "webp lossy alpha": encode_image(make_noise_image(channels=4), "WEBP"),
    "webp animated": encode_image(
        make_noise_image(), "WEBP", save_all=True, append_images=[make_noise_image().rotate(180)]
    ),
    "gif": encode_image(make_noise_image().quantize(200), "GIF", interlace=False),
    "gif interlaced": encode_image(make_noise_image().quantize(13), "GIF", interlace=True),
    "gif transparent": encode_image(make_noise_image().quantize(13), "GIF", transparency=3),
    "gif animated": encode_image(
        make_noise_image(), "GIF", save_all=True, append_images=[make_noise_image().rotate(180)]
    ),
    "bmp": encode_image(make_noise_image(), "BMP"),
    "bmp 32-bit": encode_image(make_noise_image().convert("RGBA"), "BMP"),
    "bmp palette": encode_image(make_noise_image().quantize(13), "BMP"),
    "bmp gray": encode_image(make_noise_image().convert("L"), "BMP"),
    "bmp 1-bit": encode_image(make_noise_image().convert("1"), "BMP"),
}
FILES["bmp top-down"] = FILES["bmp"].replace(struct.pack("<ii", 45, 31), struct.pack("<ii", 45, -31), 1)


@pytest.mark.parametrize("name", FILES)
def test_decode_matches_pillow(name):
    np.testing.assert_array_equal(decode_image(FILES[name]), decode_with_pillow(FILES[name]))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_decode_applies_exif_orientation(image_format, orientation):
    exif = Image.Exif()
    exif.endian = "<>"[orientation % 2]
    exif[0x010F] = "a maker, whose tag comes first"
    exif[0x0112] = orientation
    data = encode_image(make_noise_image(), image_format, exif=exif)
    assert decode_image(data).shape == ((45, 31, 3) if 5 <= orientation <= 8 else (31, 45, 3))
    np.testing.assert_array_equal(decode_image(data), decode_with_pillow(data))


def test_decode_accepts_harmless_jpeg_defects():
    valid_jpeg = FILES["jpeg"]
    corrupt_exif = encode_image(make_noise_image(), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")
    for data in (corrupt_exif, valid_jpeg + b"a video follows", valid_jpeg.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)):
        np.testing.assert_array_equal(decode_image(data), decode_with_pillow(valid_jpeg))


@pytest.mark.parametrize(("color_type", "channels"), [(0, 1), (2, 3)])
def test_decode_keeps_high_byte_of_16_bit_png(color_type, channels):
    values = np.random.default_rng(0).integers(0, 65536, (5, 7, channels)).astype(">u2")
    expected = np.broadcast_to(values >> 8, (5, 7, 3)).copy()
    expected[2, 3] = 255
    data = build_png(7, 5, 16, color_type, values, extra_chunks=[b"tRNS" + values[2, 3].tobytes()])
    np.testing.assert_array_equal(decode_image(data), expected)


def test_decode_supports_interlaced_png():
    pixels = np.asarray(make_noise_image())
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    rows = [row for top, left, row_step, column_step in passes for row in pixels[top::row_step, left::column_step]]
    np.testing.assert_array_equal(decode_image(build_png(45, 31, 8, 2, rows, interlaced=True)), pixels)


@pytest.mark.parametrize("name", ["jpeg", "jpeg progressive", "png", "webp lossy", "webp animated", "gif", "bmp"])
def test_decode_rejects_truncated_file(name):
    data = FILES[name]
    for size in (12, 25, len(data) // 2, len(data) - 20, len(data) - 3):
        assert "corrupt or truncated" in get_decode_error(data[:size])


def test_decode_rejects_missing_or_corrupt_pixel_data():
    jpeg, png = FILES["jpeg"], FILES["png"]
    assert "JPEG" in get_decode_error(jpeg[:-400] + jpeg[-2:])
    assert "PNG" in get_decode_error(png[:200] + bytes([png[200] ^ 1]) + png[201:])
    assert "PNG" in get_decode_error(build_png(45, 32, 8, 2, np.asarray(make_noise_image())))


def test_decode_rejects_too_many_progressive_scans():
    data = FILES["jpeg progressive"]
    first_scan = data.index(b"\xff\xda")
    scan = data[first_scan : data.index(b"\xff\xc4", first_scan)]
    assert "progressive scans" in get_decode_error(data[:first_scan] + scan * 200 + data[first_scan:])


def test_decode_rejects_header_above_pixel_limit():
    jpeg = FILES["jpeg"].replace(struct.pack(">HH", 31, 45), struct.pack(">HH", 60000, 50000), 1)
    webp = FILES["webp lossy"].replace(struct.pack("<HH", 45, 31), struct.pack("<HH", 16000, 15000), 1)
    assert "at most 67108864 pixels and 65535 per side, got 50000x60000" in get_decode_error(jpeg)
    assert "got 16000x15000" in get_decode_error(webp)
    for name, size_format in (("gif", "<HH"), ("bmp", "<ii")):
        assert "got 9000x8000" in get_decode_error(
            FILES[name].replace(struct.pack(size_format, 45, 31), struct.pack(size_format, 9000, 8000))
        )
    assert "got 8193x8192" in get_decode_error(build_png(8193, 8192, 8, 2, []))
    assert "got 2000000x1" in get_decode_error(build_png(2000000, 1, 8, 2, []))


OTHER_FORMATS = {
    image_format: encode_image(make_noise_image(), image_format) for image_format in ("TIFF", "ICO", "PDF")
} | {
    "HEIC": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "AVIF": b"\0\0\0\x1cftypavif\0\0\0\0",
    "SVG": b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>',
    "an HTML page": b"<!DOCTYPE html><title>404</title>",
    "an empty file": b"",
    "data of an unknown format": b"hello",
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_decode_identifies_unsupported_formats(name):
    assert f"expected JPEG, PNG, WebP, GIF or BMP, got {name}" in get_decode_error(OTHER_FORMATS[name])


@pytest.fixture(scope="module")
def processor():
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(models.make_hf_directory("vl"))


# (resample, min_tiles, max_tiles, use_thumbnail)
SETTINGS = {
    "LFM2.5-VL-450M": ("bilinear", 2, 10, True),
    "LFM2.5-VL-3B": ("bicubic", 1, 10, True),
    "LFM2-VL-450M": ("bicubic", 2, 10, False),
    "untiled": ("bilinear", 1, 1, True),
}
SIZES = {
    "LFM2.5-VL-450M": [(1, 1), (64, 169), (256, 384), (400, 600), (720, 720), (736, 736), (720, 1600), (10000, 20)],
    "LFM2.5-VL-3B": [(1, 1), (3, 700), (640, 480), (721, 721), (1024, 977), (1056, 384), (1920, 1080)],
    "LFM2-VL-450M": [(100, 37), (1280, 720), (512, 1500)],
    "untiled": [(1500, 1100)],
}


@pytest.mark.parametrize(("name", "size"), [(name, size) for name in SIZES for size in SIZES[name]], ids=str)
def test_tiles_and_markers_match_transformers(processor, name, size):
    resample, min_tiles, max_tiles, use_thumbnail = SETTINGS[name]
    image = make_noise_image(*size)
    expected = processor(
        images=[image],
        text="<image>",
        add_special_tokens=False,
        return_tensors="pt",
        resample=Image.Resampling[resample.upper()],
        min_tiles=min_tiles,
        max_tiles=max_tiles,
        use_thumbnail=use_thumbnail,
    )
    actual = read_segments(
        encode_image(image, "PNG", compress_level=0), "tile", resample, min_tiles, max_tiles, int(use_thumbnail)
    )

    text = "".join(part if isinstance(part, str) else "<image>" * (part.size // (32 * 32 * 3)) for part in actual)
    assert text == processor.tokenizer.decode(expected["input_ids"][0])
    tiles = [part for part in actual if not isinstance(part, str)]
    shapes = expected["spatial_shapes"].tolist()
    for tile, patches, (rows, columns) in zip(tiles, expected["pixel_values"].numpy(), shapes, strict=True):
        pixels = patches[: rows * columns].reshape(rows, columns, 16, 16, 3).swapaxes(1, 2).reshape(16 * rows, -1, 3)
        np.testing.assert_array_equal(tile, np.rint(pixels * 127.5 + 127.5))
