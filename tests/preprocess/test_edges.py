"""A size that follows the picture, against transformers' own processors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import clbridge as cb
from tests.support import frames, machine
from tests.support.memory import buffer_of, tensor_of
from tests.support.models import plain_run, unary

# facebook/detr-resnet-50's preprocessor_config.json.
DETR = {
    "do_normalize": True, "do_resize": True, "image_processor_type": "DetrImageProcessor",
    "format": "coco_detection", "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225], "size": {"shortest_edge": 800, "longest_edge": 1333},
}  # fmt: skip


def size_of(spec, width, height, **fields):
    return spec.geometry(cb.FrameFormat("rgb", width, height, **fields)).tensor_size


@pytest.mark.sweep
@pytest.mark.parametrize("photo", ["chelsea", "rocket"])
@pytest.mark.costly
@pytest.mark.large
def test_detrs_configuration_gives_transformers_pixels(queue, data, photo):
    processor = machine.module("transformers").DetrImageProcessorPil.from_dict(DETR)
    rgb = frames.photo(data, photo, even=False)
    rgb = rgb if photo == "chelsea" else rgb[:, :211]
    spec, fmt = cb.PreprocessSpec.from_config(DETR), cb.FrameFormat("rgb", *rgb.shape[1::-1])
    found = cb.Preprocessor(queue, spec)(buffer_of(queue, rgb), fmt).get()
    expected = processor(rgb, return_tensors="np")["pixel_values"]
    # Pillow rounds to whole levels after each of its two passes.
    assert_allclose(found, expected, atol=1.01 / 255 / 0.224)


@pytest.mark.costly
@pytest.mark.large
def test_sizes_are_rounded_as_transformers_does():
    machine.module("transformers")
    from transformers.image_transforms import get_size_with_aspect_ratio

    noise = np.random.default_rng(0)
    sizes = [*noise.integers(20, 2000, (3000, 2)).tolist(), (800, 800), (1333, 750), (1334, 750)]
    for longest in (1333, None):
        spec = cb.PreprocessSpec(shortest_edge=800, longest_edge=longest)
        for width, height in (s for s in sizes if max(s) < 40 * min(s)):
            expected = get_size_with_aspect_ratio((height, width), 800, longest)[::-1]
            assert size_of(spec, width, height) == expected


def test_the_forms_of_the_configuration():
    spec, plain = cb.PreprocessSpec.from_config(DETR), DETR | {"size": 800, "do_pad": True}
    assert cb.PreprocessSpec.from_config(plain) == spec
    assert cb.PreprocessSpec.from_config(plain | {"max_size": 999}).longest_edge == 999
    assert size_of(cb.PreprocessSpec.from_config(DETR, width=64, height=32), 99, 99) == (64, 32)
    assert eval(repr(spec), vars(cb)) == spec


def test_one_edge_padding_and_orientation():
    assert size_of(cb.PreprocessSpec(longest_edge=1024), 451, 300) == (1024, 681)
    assert size_of(cb.PreprocessSpec(longest_edge=8), 1, 300) == (1, 8)
    assert size_of(cb.PreprocessSpec(shortest_edge=100), 451, 300, orientation=6) == (100, 150)
    padded = cb.PreprocessSpec(shortest_edge=100, fit="letterbox", pad_multiple=32)
    geometry = padded.geometry(cb.FrameFormat("rgb", 451, 300))
    assert (geometry.tensor_size, geometry.content) == ((160, 128), (5, 14, 150, 100))


def test_the_exported_graph_and_a_models_free_size(queue):
    network = unary("Identity", "float[1, 3, H, W]")
    spec = cb.PreprocessSpec.from_model(network, shortest_edge=10)
    rgb, fmt = np.dstack(frames.random_components("rgb", 30, 20)), cb.FrameFormat("rgb", 30, 20)
    x = cb.Preprocessor(queue, spec)(buffer_of(queue, rgb), fmt).get()
    assert x.shape == (1, 3, 10, 15)
    assert_allclose(plain_run(cb.to_onnx(spec, fmt, network), {"frame": rgb})["y"], x, atol=1e-5)
    small, rest = spec.split(network)
    pixels = cb.Preprocessor(queue, small)(buffer_of(queue, rgb), fmt).get()
    assert_allclose(plain_run(rest, {"pixels": pixels})["y"], x, atol=0.51 / 255)


def test_what_needs_a_fixed_size_says_so(queue):
    spec, source = cb.PreprocessSpec(shortest_edge=800), buffer_of(queue, np.zeros(900, "u1"))
    preprocess, formats = (
        cb.Preprocessor(queue, spec),
        [cb.FrameFormat("rgb", n, 3) for n in (3, 4)],
    )
    with pytest.raises(ValueError, match=r"With shortest_edge, .* different sizes"):
        preprocess([source] * 2, formats)
    with pytest.raises(ValueError, match="leave shortest_edge out"):
        preprocess.crops(source, formats[0], tensor_of(queue, np.zeros((1, 4), "f")))
    with pytest.raises(ValueError, match="smaller longest_edge"):
        preprocess(source, cb.FrameFormat("rgb", 300, 1))
    with pytest.raises(ValueError, match="has a fixed width"):
        cb.PreprocessSpec.from_model(unary("Neg", "float[1, 3, 8, 8]"), shortest_edge=8)
    with pytest.raises(ValueError, match="a larger longest_edge"):
        cb.PreprocessSpec(shortest_edge=9, longest_edge=8)
    with pytest.raises(ValueError, match="For a centre crop"):
        cb.PreprocessSpec(shortest_edge=9, fit="crop")
    with pytest.raises(TypeError, match="has no height"):
        cb.PreprocessSpec(9)
