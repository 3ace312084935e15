import json
import pickle
import warnings

import numpy as np
import onnxruntime as ort
import pytest

import clbridge as cb
from tests.support.models import unary

Spec = cb.PreprocessSpec
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
STATISTICS = {"image_mean": list(IMAGENET["mean"]), "image_std": list(IMAGENET["std"])}
PILLOW = {"antialias": True, "align": "center-floor"}
CUBIC_CROP = {"fit": "crop", "interpolation": "cubic", "crop_fraction": 0.875, **IMAGENET, **PILLOW}
DINO = {
    "image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 256}, "resample": 3,
    "do_center_crop": True, "crop_size": {"height": 224, "width": 224},
    "do_convert_rgb": True, **STATISTICS,
}  # fmt: skip
SQUARE = {"size": {"height": 64, "width": 64}, "resample": 2, **STATISTICS}
DETR = {
    "image_processor_type": "DetrImageProcessor",
    "size": {"shortest_edge": 800, "longest_edge": 1333},
}
TIMM = {"input_size": [3, 224, 224], "interpolation": "bicubic", "crop_pct": 0.95, **IMAGENET}


def test_it_is_frozen_printable_and_picklable():
    spec = Spec(8, 4, mean=np.float32([1, 2, 3]), dtype=np.float16, fit="LetterBox")
    assert (
        repr(spec) == "PreprocessSpec(8, 4, fit='letterbox', mean=(1.0, 2.0, 3.0), dtype='float16')"
    )
    assert {pickle.loads(pickle.dumps(spec)), eval(repr(spec), vars(cb))} == {spec}
    with pytest.raises(AttributeError):
        spec.width = 9


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"width": 0}, "width must be at least 1"),
        ({"height": 40000}, "at most 32768"),
        ({"std": (1, 0, 1)}, "std must not be zero"),
        ({"std": np.nan}, "std must be finite"),
        ({"std": 1e-45}, "too large"),
        ({"mean": (1, 2)}, "one per channel"),
        ({"mean": (1, 2, 3), "channels": "gray"}, "one per channel"),
        ({"interpolation": "lanczos"}, "'cubic'"),
        ({"pad": 300}, "0..255"),
        ({"dtype": "uint8"}, "scale=1"),
        ({"dtype": "int8", "scale": 1, "zero_point": 128}, "at most 127"),
        ({"dtype": "uint8", "mean": 0.5, "std": 0.25}, "few levels"),
        ({"dtype": "int8", "scale": 1}, "zero_point=-128"),
        ({"zero_point": 3}, "integer dtype"),
        ({"fit": "letterbox", "crop_fraction": 0.9}, "crops nothing"),
        ({"fit": "crop", "crop_fraction": 0}, "between"),
        ({"pad_multiple": 32}, "letterbox"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(ValueError, match=message):
        Spec(**{"width": 64, "height": 64} | keywords)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (DINO, Spec(224, 224, **CUBIC_CROP)),
        (
            {
                "feature_extractor_type": "ConvNextFeatureExtractor",
                "size": 224,
                "crop_pct": 0.875,
                **STATISTICS,
            },
            Spec(224, 224, **CUBIC_CROP),
        ),
        (
            {"image_processor_type": "ConvNextImageProcessor", "size": 384},
            Spec(384, 384, interpolation="cubic", mean=0.5, std=0.5, **PILLOW),
        ),
        ({"do_resize": True, "size": 224}, Spec(224, 224, mean=0.5, std=0.5, **PILLOW)),
        (
            {"image_processor_type": "DeiTImageProcessorFast", **STATISTICS},
            Spec(224, 224, **CUBIC_CROP | {"fit": "stretch"}),
        ),
        (
            {
                "size": {"height": 48, "width": 64},
                "do_rescale": False,
                "do_normalize": False,
                "do_pad": False,
            },
            Spec(64, 48, scale=1, **PILLOW),
        ),
        (
            {"pretrained_cfg": TIMM},
            Spec(224, 224, **CUBIC_CROP | {"crop_fraction": 0.95, "align": "center"}),
        ),
        (
            TIMM | {"crop_mode": "border", "crop_pct": 1.0},
            Spec(
                224,
                224,
                fit="letterbox",
                interpolation="cubic",
                antialias=True,
                pad=(124, 116, 104),
                **IMAGENET,
            ),
        ),
    ],
)
def test_configs(config, expected):
    assert Spec.from_config(config) == expected


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("RTDetr", {"do_pad": True, "pad_size": None}),
        ("Detr", {"do_pad": True, "pad_size": {"height": 64, "width": 64}}),
        ("Mask2Former", {"ignore_index": 255, "num_labels": 80, "size_divisor": 32}),
    ],
)
def test_keys_that_change_no_pixel_are_accepted(name, keys):
    config = SQUARE | {"image_processor_type": f"{name}ImageProcessor"}
    assert Spec.from_config(config | keys) == Spec.from_config(config)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [("N, K, 8, 8", "nchw"), ("N, 8, 8, K", "nhwc"), ("N, num_channels, H, W", "nchw")],
)
def test_a_free_channel_axis_is_found(shape, layout):
    found = Spec.from_model(unary("Identity", f"float[{shape}]"), width=8, height=8)
    assert found == Spec(8, 8, layout=layout)


def test_a_config_gives_exactly_its_resize():
    for crop, side in ((c, s) for c in range(200, 260) for s in range(c, 300)):
        spec = Spec.from_config(DINO | {"size": {"shortest_edge": side}, "crop_size": crop})
        assert spec.geometry(cb.FrameFormat("rgb", 500, 500)).content[2] == side


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (DETR | {"size": {"max_height": 800, "max_width": 800}}, "max_height"),
        (DINO | {"resample": 1}, "'resample' is 'lanczos'"),
        (DINO | {"do_pad": True, "pad_size": {"height": 256, "width": 256}}, "'do_pad'"),
        (SQUARE | {"image_processor_type": "Owlv2ImageProcessor", "do_pad": True}, "'do_pad'"),
        (SQUARE | {"image_processor_type": "DPTImageProcessor", "size_divisor": 7}, "divisor"),
        (DINO | {"do_resize": False}, "'do_resize'"),
        (DINO | {"rescale_offset": True}, "'rescale_offset'"),
        (DINO | {"crop_size": 300}, "'crop_size'"),
        (DINO | {"crop_size": 0}, "'crop_size' must be at least 1"),
        (DINO | {"size": {"shortest_edge": "256"}}, "'size' must be an integer, got '256'"),
        (
            {
                "image_processor_type": "NovelImageProcessor",
                "size": 224,
                "resample": 2,
                **STATISTICS,
            },
            "'size'",
        ),
        (DINO | {"image_processor_type": "LevitImageProcessor"}, "LevitImageProcessor"),
        (TIMM | {"interpolation": "lanczos"}, "'interpolation'"),
        (TIMM | {"crop_mode": "border"}, "'crop_mode'"),
        (TIMM | {"input_size": 224}, "malformed"),
        ({"hidden_size": 768}, "neither"),
    ],
)
def test_steps_that_cannot_be_honoured_are_named(config, named):
    with pytest.raises(ValueError, match=named):
        Spec.from_config(config)


def test_statistics_in_levels_with_the_default_scale_are_warned_of():
    with pytest.warns(RuntimeWarning, match="pass scale=1") as caught:
        Spec(224, 224, mean=(123.675, 116.28, 103.53), std=58)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        Spec(224, 224, mean=(123.675, 116.28, 103.53), std=58, scale=1)


def test_keywords_replace_a_refused_step():
    assert Spec.from_config(DETR, width=800, height=600, fit="stretch") == Spec(
        800, 600, antialias=True, **IMAGENET
    )


def test_keywords_take_along_what_belongs_to_them():
    assert Spec.from_config(DINO, channels="bgr").mean == IMAGENET["mean"][::-1]
    for config in (DINO, TIMM):
        assert Spec.from_config(config, fit="letterbox").crop_fraction == 1
    assert Spec.from_model(unary("Identity", "float[1, 3, 4, 8]")) == Spec(8, 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files(tmp_path, encoding):
    path = tmp_path / "preprocessor_config.json"
    path.write_text(
        json.dumps(DINO, indent=2).replace("224", "224.0", 2) + "\n\n", encoding, newline="\r\n"
    )
    assert Spec.from_config(path) == Spec.from_config(tmp_path) == Spec.from_config(DINO)
    path.write_text("{", encoding)
    with pytest.raises(ValueError, match=r"preprocessor_config\.json is not JSON"):
        Spec.from_config(path)


def test_from_a_model(queue):
    def read(tensor, **keywords):
        return Spec.from_model(cb.Session(queue, unary("Identity", tensor)), **keywords)

    assert read("float16[N, 3, 48, 64]", fit="crop") == Spec(64, 48, dtype="float16", fit="crop")
    assert read("uint8[1, 48, 64, 1]") == Spec(
        64, 48, layout="nhwc", channels="gray", dtype="uint8", scale=1
    )
    assert read("float[1, 3, H, W]", width=8, height=4) == Spec(8, 4)
    for tensor, message in (
        ("float[1, 3, H, W]", "free width"),
        ("float[1, 3, 8, 3]", "layout="),
        ("float[4]", "four axes"),
    ):
        with pytest.raises(ValueError, match=message):
            read(tensor)


def test_from_a_model_in_onnx_runtimes_own_format(tmp_path):
    options, path = ort.SessionOptions(), tmp_path / "model.ort"
    options.optimized_model_filepath = str(path)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    graph = unary("Neg", "float[1, 24, 32, 3]").SerializeToString()
    ort.InferenceSession(graph, options, ["CPUExecutionProvider"])
    for source in (path, str(path), path.read_bytes()):
        assert Spec.from_model(source) == Spec(32, 24, layout="nhwc")
    with pytest.raises(ValueError, match=r"own format. Pass the \.onnx file"):
        Spec(32, 24, layout="nhwc").split(path)
    with pytest.raises(ValueError, match=r"\.ort model could not be read"):
        Spec.from_model(path.read_bytes()[:40])


def test_a_folders_processor_config_wins(tmp_path):
    def side_after(name, config):
        (tmp_path / name).write_text(json.dumps(config))
        return cb.PreprocessSpec.from_config(tmp_path).width

    vit = {"image_processor_type": "ViTImageProcessor"}
    assert side_after("processor_config.json", {"image_processor": vit | {"size": 96}}) == 96
    assert side_after("preprocessor_config.json", vit | {"size": 64}) == 96
    assert side_after("processor_config.json", {"processor_class": "ViTProcessor"}) == 64


def test_processors_that_do_not_antialias():
    def spec_of(name):
        config = {"size": {"width": 8, "height": 8}, "resample": 2, "do_normalize": False}
        return cb.PreprocessSpec.from_config(config | {"image_processor_type": name})

    assert not spec_of("DepthProImageProcessorFast").antialias
    assert not spec_of("PPDocLayoutV3ImageProcessor").antialias
    assert spec_of("SwinImageProcessor").antialias
    with pytest.raises(ValueError, match="a filter of its own"):
        spec_of("ZoeDepthImageProcessor")
