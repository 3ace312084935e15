"""Frames for tests, laid out from the formats' public definitions and not from clbridge's table."""

import numpy as np
from PIL import Image

import clbridge as cb

RGB_ORDERS = {"rgb": "rgb", "bgr": "bgr", "rgba": "rgba", "bgra": "bgra"}
YUV_420, YUV_422 = ("nv12", "nv21", "i420", "yv12", "p010"), ("yuy2", "uyvy")
YUV = YUV_420 + YUV_422
NAMES = ("gray", "gray16", *RGB_ORDERS, "rgbp", "gbrp", "rgbf32", "rgbaf32", *YUV)
LUMA = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}


def random_components(name, width, height, seed=0):
    """Noise, as [grey], [R, G, B] or [Y, U, V]. Most such YUV is outside the RGB cube."""
    random = np.random.default_rng(seed)
    sizes = [(height, width)] * (1 if name.startswith("gray") else 3)
    if name in YUV:
        sizes[1:] = [((height + 1) // 2 if name in YUV_420 else height, (width + 1) // 2)] * 2
    if name.endswith("f32"):
        return [random.random(size, np.float32) for size in sizes]
    top = {"gray16": 65536, "p010": 1024}.get(name, 256)
    return [random.integers(0, top, size).astype("u1" if top == 256 else "u2") for size in sizes]


def planes(name, components):
    """The planes of a tight frame, each as rows of bytes."""
    if name in RGB_ORDERS:
        named = dict(zip("rgba", [*components, np.full_like(components[0], 77)], strict=True))
        found = [np.dstack([named[c] for c in RGB_ORDERS[name]])]
    elif name.endswith("f32"):
        found = [np.dstack(components + [np.full_like(components[0], np.nan)] * ("a" in name))]
    elif name in YUV_422:
        y, u, v = components
        y = np.pad(y, ((0, 0), (0, y.shape[1] % 2)), constant_values=255)
        even, odd = y[:, ::2], y[:, 1::2]
        found = [np.dstack([even, u, odd, v] if name == "yuy2" else [u, even, v, odd])]
    elif name in ("nv12", "nv21", "p010"):
        y, u, v = (c << 6 if name == "p010" else c for c in components)
        found = [y, np.dstack([v, u] if name == "nv21" else [u, v])]
    else:
        found = [
            components[i]
            for i in {"yv12": (0, 2, 1), "gbrp": (1, 2, 0)}.get(name, range(len(components)))
        ]
    return [np.ascontiguousarray(p).reshape(len(p), -1).view(np.uint8) for p in found]


def tight(name, components):
    return np.concatenate([plane.ravel() for plane in planes(name, components)])


def pitched(rows, pitches, offsets, poison=255):
    """Planes in one block of poison, which ends with the last byte of the last row."""
    stops = [
        o + p * (len(r) - 1) + r.shape[1] for r, p, o in zip(rows, pitches, offsets, strict=True)
    ]
    block = np.full(max(stops), poison, np.uint8)
    for plane, pitch, offset in zip(rows, pitches, offsets, strict=True):
        np.ndarray(plane.shape, np.uint8, block, offset, (pitch, 1))[...] = plane
    return block


def decoded(name, components, matrix=None, levels=None):
    """The RGB picture in float64 on 0..255, from the recommendations' own equations."""
    values = [c.astype(np.float64) for c in components]
    if name not in YUV:
        white = 1 if name.endswith("f32") else 65535 if name == "gray16" else 255
        return np.dstack(values * (3 // len(values))) * 255 / white
    y, u, v = values
    u, v = (
        c.repeat(2, 1).repeat(1 + (name in YUV_420), 0)[: y.shape[0], : y.shape[1]] for c in (u, v)
    )
    level = 4 if name == "p010" else 1
    if levels == "limited":
        y, pb, pr = (y / level - 16) / 219, (u / level - 128) / 224, (v / level - 128) / 224
    else:
        y, pb, pr = (c / (256 * level - 1) for c in (y, u - 128 * level, v - 128 * level))
    kr, kb = LUMA[matrix]
    r, b = y + 2 * (1 - kr) * pr, y + 2 * (1 - kb) * pb
    return np.clip(np.dstack([r, (y - kr * r - kb * b) / (1 - kr - kb), b]), 0, 1) * 255


def encoded(rgb, matrix="bt601", levels="limited"):
    """[Y, U, V] at 4:2:0 for an RGB picture."""
    r, g, b = np.moveaxis(rgb / 255, -1, 0)
    kr, kb = LUMA[matrix]
    y = kr * r + (1 - kr - kb) * g + kb * b
    chroma = [(b - y) / (2 - 2 * kb), (r - y) / (2 - 2 * kr)]
    chroma = [np.pad(c, [(0, n % 2) for n in c.shape], "edge") for c in chroma]
    chroma = [c.reshape(len(c) // 2, 2, -1, 2).mean(axis=(1, 3)) for c in chroma]
    black, luma, spread = (16, 219, 224) if levels == "limited" else (0, 255, 255)
    return [
        np.rint(c).clip(0, 255).astype("u1")
        for c in (black + luma * y, *(128 + spread * c for c in chroma))
    ]


def format_of(name, width, height, **keywords):
    colour = {"matrix": "bt601", "range": "limited"} if name in YUV else {}
    return cb.FrameFormat(name, width, height, **colour | keywords)


def photo(data, name, *, even=True):
    """A photo as RGB, by default trimmed to an even size."""
    pixels = np.array(Image.open(next((data / "photos").glob(f"{name}.*"))).convert("RGB"))
    return pixels[: len(pixels) // 2 * 2, : pixels.shape[1] // 2 * 2].copy() if even else pixels
