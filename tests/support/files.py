"""Small files in the formats that Pillow cannot write: HEIC, text PDFs and ICC profiles."""

import io
import struct
import zlib

import av
import numpy as np
from PIL import Image

COLOURS = np.array([(200, 30, 30), (30, 160, 60), (30, 60, 200), (240, 140, 20)], np.uint8)


def squares(colours=COLOURS, side=32):
    """A row of plain squares."""
    return np.asarray(colours)[None].repeat(side, 0).repeat(side, 1)


def colours_of(pixels, count=4):
    """The middle of each of those squares."""
    pixels = np.asarray(pixels).astype(int)
    step = pixels.shape[1] // count
    return pixels[len(pixels) // 2, step // 2 :: step]


def encoded(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def multi_frame(images, kind, **options):
    first, *rest = (image.copy() for image in images)  # Pillow leaves its settings on the images.
    return encoded(first, kind, save_all=True, append_images=rest, **options)


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def _fixed(*values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def _icc(space, connection, tags):
    header = bytearray(128)
    header[8:24] = b"\x02\x10\0\0" + (b"prtr" if space == b"CMYK" else b"mntr") + space + connection
    header[36:40], header[68:80] = b"acsp", _fixed(0.9642, 1, 0.8249)
    table, body = struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    header[:4] = struct.pack(">I", 128 + len(table) + len(body))
    return bytes(header) + table + body


def _gamma(value):
    return b"curv" + struct.pack(">IIH", 0, 1, round(value * 256))


def rgb_profile(to_xyz, gamma):
    """The matrix's columns are the XYZ of red, green and blue."""
    tags = {b"%cXYZ" % c: b"XYZ \0\0\0\0" + _fixed(*xyz) for c, xyz in zip(b"rgb", to_xyz.T, strict=True)}
    return _icc(b"RGB ", b"XYZ ", tags | {b"%cTRC" % c: _gamma(gamma) for c in b"rgb"})


def grey_profile(gamma):
    return _icc(b"GRAY", b"XYZ ", {b"kTRC": _gamma(gamma)})


def cmyk_profile(cyan_lab):
    """A press whose cyan ink alone prints this 8-bit Lab colour. Any other ink prints black."""
    corners = [(255, 128, 128)] + [(0, 128, 128)] * 15
    corners[0b1000] = cyan_lab
    head = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + _fixed(*np.eye(3).flat)
    table = head + bytes(range(256)) * 4 + np.array(corners, np.uint8).tobytes() + bytes(range(256)) * 3
    return _icc(b"CMYK", b"Lab ", {b"A2B0": table})


def _box(kind, *parts):
    return struct.pack(">I", 8 + sum(map(len, parts))) + kind + b"".join(parts)


def heic(pixels, quarter_turns=0, primaries=1, transfer=13):
    """One HEVC frame, taken from an MP4. The turns are anticlockwise."""
    height, width, _ = pixels.shape
    with av.open(clip := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx265", 1, {"x265-params": "lossless=1:bframes=0:log-level=none"})
        stream.codec_context.width, stream.codec_context.height = width, height
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels)), *stream.encode()])
    with av.open(io.BytesIO(clip.getvalue())) as container:
        setup, frame = container.streams.video[0].codec_context.extradata, bytes(next(container.demux()))
    flags = bytes(4)
    properties = _box(
        b"ipco",
        _box(b"hvcC", setup),
        _box(b"ispe", flags, struct.pack(">II", width, height)),
        _box(b"colr", b"nclx", struct.pack(">HHHB", primaries, transfer, 6, 0)),
        _box(b"irot", bytes([quarter_turns])),
    )
    brand = _box(b"ftyp", b"heic", flags, b"mif1heic")
    meta = _box(
        b"meta",
        flags,
        _box(b"hdlr", flags, flags, b"pict", bytes(13)),
        _box(b"pitm", flags, struct.pack(">H", 1)),
        _box(b"iloc", flags, struct.pack(">BBHHHHII", 0x44, 0, 1, 1, 0, 1, len(brand) + 8, len(frame))),
        _box(b"iinf", flags, b"\0\1", _box(b"infe", b"\2\0\0\0", struct.pack(">HH", 1, 0), b"hvc1\0")),
        _box(b"iprp", properties, _box(b"ipma", flags, struct.pack(">IHB", 1, 1, 4), b"\x81\2\3\x84")),
    )
    return brand + _box(b"mdat", frame) + meta


def pdf(contents, size=(144, 72), page_keys="", catalog_keys="", trailer_keys=""):
    """A page for each content stream. The font is /F."""
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(contents)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog_keys} >>",
        f"<< /Type /Pages /Count {len(contents)} /Kids [{kids}] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for content in contents:
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {size[0]} {size[1]}] {page_keys} "
            f"/Resources << /Font << /F 3 0 R >> >> /Contents {len(objects) + 2} 0 R >>",
            f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        ]
    text, table = "%PDF-1.7\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer_keys} >>\n"
    return f"{text}{table}{trailer}startxref\n{len(text)}\n%%EOF".encode()


def written(text):
    return f"BT /F 12 Tf 10 30 Td ({text}) Tj ET"
