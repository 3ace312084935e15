"""Reading a spec from a Hugging Face or timm configuration."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clbridge.errors import integer

Fields = dict[str, Any]

#: What is looked for in a folder.
FILES = "processor_config.json", "preprocessor_config.json", "config.json"

_HALF = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_OPENAI = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_SHORT_SIDE = {"default_to_square": False, "do_center_crop": True, "crop_size": 224}
# What each processor class of transformers does about the keys that a file leaves out.
_FAMILIES: dict[str, Fields] = {
    "vit": {**_HALF, "resample": 2, "size": 224},
    "siglip": {**_HALF, "resample": 3, "size": 224},
    "dpt": {**_HALF, "resample": 3, "size": 384},
    "segformer": {**_IMAGENET, "resample": 2, "size": 512},
    "deit": {**_HALF, "resample": 3, "size": 256, "do_center_crop": True, "crop_size": 224},
    "clip": {**_OPENAI, **_SHORT_SIDE, "resample": 3, "size": 224},
    "bit": {**_OPENAI, **_SHORT_SIDE, "resample": 3, "size": 224},
    "mobilenetv1": {**_HALF, **_SHORT_SIDE, "resample": 2, "size": 256},
    "mobilenetv2": {**_HALF, **_SHORT_SIDE, "resample": 2, "size": 256},
    "convnext": {
        **_HALF,
        "resample": 3,
        "size": 384,
        "default_to_square": False,
        "crop_pct": 0.875,
    },
    "detr": {**_IMAGENET, "resample": 2, "size": {"shortest_edge": 800, "longest_edge": 1333}},
}
_HONOURED = {
    "do_resize", "size", "default_to_square", "resample", "do_center_crop", "crop_size", "crop_pct",
    "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std",
    "do_flip_channel_order", "ensure_multiple_of",
}  # fmt: skip
# These concern labels, the library or its output, and not the pixels.
_IRRELEVANT = {
    "image_processor_type", "feature_extractor_type", "processor_class", "transformers_version",
    "do_convert_rgb", "do_reduce_labels", "reduce_labels", "do_convert_annotations", "format",
    "data_format", "input_data_format", "return_tensors", "device", "disable_grouping", "auto_map",
    "ignore_index", "num_labels", "id2label", "label2id", "class_names", "class_info_file",
    "metadata", "num_text", "repo_path",
}  # fmt: skip
_PADDING = {"do_pad", "pad_size", "size_divisor", "size_divisibility"}
# Besides those in _FAMILIES, these pad last. Others, such as OWLv2, pad to a square first.
_PADS_LAST = re.compile(r".*detr|dfine|yolos|groundingdino|maskformer|mask2former|oneformer")
# Nothing in the file shows that these resize as OpenCV does, or in a way of their own.
_ALIASING = re.compile(r"depthpro|ppdoclayout.*|ppocr.*rec|rfdetr")
_OWN_FILTER = re.compile(r"molmo2|owlv2|phi4multimodal|sapiens2|zoedepth")
_PILLOW = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_FILTERS = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic", "box": "area"}


class _Refused(ValueError):
    pass


def config_fields(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Fields) -> Fields:
    """The spec's fields. A step that ``overrides`` replaces is not refused."""
    config, label = _read(source)
    timm = config.get("pretrained_cfg", config)
    try:
        if "input_size" in timm:
            return _overridden(_from_timm(timm, overrides), overrides)
        config = config.get("image_processor", config)
        if not config.keys() & (_HONOURED | {"image_processor_type", "feature_extractor_type"}):
            raise _Refused("it is neither a preprocessor_config.json nor a timm configuration")
        return _overridden(_from_transformers(config, overrides), overrides)
    except _Refused as error:
        raise ValueError(f"{label} cannot be honoured: {error}") from None
    except (KeyError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise ValueError(f"{label} has a missing or malformed value: {error}") from error


def _overridden(fields: Fields, overrides: Fields) -> Fields:
    if overrides.get("fit", fields.get("fit")) != fields.get("fit"):
        fields.pop("crop_fraction", None)  # It belongs to the fit that is replaced.
    if overrides.keys() & {"width", "height"}:  # A fixed size replaces one that follows.
        fields = {name: value for name, value in fields.items() if not name.endswith("_edge")}
    if {fields.get("channels", "rgb"), str(overrides.get("channels")).lower()} == {"rgb", "bgr"}:
        fields = _reversed(fields)
    return fields | overrides


def _reversed(fields: Fields) -> Fields:
    """For the other channel order: the statistics go with their colours."""
    return {key: v[::-1] if isinstance(v, list | tuple) else v for key, v in fields.items()}


def _read(source: Any) -> tuple[Mapping[str, Any], str]:
    if isinstance(source, Mapping):
        return source, "The configuration"
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"config must be a path or a dict, got {type(source).__name__}")
    path = Path(source)
    if path.is_dir():
        # As in transformers, the newer file wins if it has an image processor.
        newer, older, timms = (path / name for name in FILES)
        if newer.exists() and "image_processor" in (found := _read(newer))[0]:
            return found
        path = older if older.exists() else timms
    try:
        config = json.loads(
            path.read_bytes(), parse_float=_number
        )  # From bytes, it knows a BOM, UTF-16 and UTF-32.
    except OSError as error:
        raise ValueError(
            f"{path} could not be read ({error.strerror}). Pass a local file."
        ) from error
    except ValueError as error:
        raise ValueError(f"{path} is not JSON in UTF-8 or UTF-16: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(config).__name__}")
    return config, str(path)


def _number(text: str) -> float:
    """Some tools write 224 as 224.0."""
    return int(float(text)) if float(text).is_integer() else float(text)


def _filter(key: str, name: Any, overrides: Fields) -> Fields:
    if name not in _FILTERS and "interpolation" not in overrides:
        raise _Refused(
            f"{key!r} is {name!r}, and clbridge has {', '.join(_FILTERS)}. "
            "Pass interpolation= to use one of those."
        )
    return {"interpolation": _FILTERS.get(name), "antialias": True}


def _from_timm(config: Mapping[str, Any], overrides: Fields) -> Fields:
    channels, height, width = config["input_size"]
    mode, fraction = config.get("crop_mode") or "center", config.get("crop_pct") or 0.875
    mean, std = (
        config.get("mean", _IMAGENET["image_mean"]),
        config.get("std", _IMAGENET["image_std"]),
    )
    if channels not in (1, 3):
        raise _Refused(f"'input_size' has {channels} channels, and clbridge makes 1 or 3")
    if config.get("crop_border_pixels"):
        raise _Refused("'crop_border_pixels' is not a step of clbridge. Give the frame a roi.")
    fit = {"center": "crop", "squash": "stretch", "border": "letterbox"}.get(mode)
    if (
        fit is None or fraction > 1 or (fit == "letterbox" and fraction != 1)
    ) and "fit" not in overrides:
        raise _Refused(f"'crop_mode' {mode!r} with 'crop_pct' {fraction} is not a fit of clbridge")
    fields = {"width": width, "height": height, "fit": fit, "mean": mean, "std": std}
    fields["channels"] = "gray" if channels == 1 else "rgb"
    if fit == "letterbox":
        fields["pad"] = [round(255 * value) for value in mean]
    else:
        fields["crop_fraction"] = min(fraction, 1)
    return fields | _filter("interpolation", config.get("interpolation", "bicubic"), overrides)


def _from_transformers(given: Mapping[str, Any], overrides: Fields) -> Fields:
    name = given.get("image_processor_type") or given.get("feature_extractor_type") or ""
    family = re.sub("(imageprocessor|featureextractor).*", "", name.lower())
    # transformers takes a file that names no class, and a plain size, for ViT's.
    defaults = _FAMILIES.get(family or "vit", {})
    config = {**defaults, **{key: value for key, value in given.items() if value is not None}}
    config = _as_detr_reads_it(config) if family == "detr" else config
    if defaults or _PADS_LAST.fullmatch(family):
        config = _without_idle_padding(config)
    geometry_given = {"width", "height", "fit"} <= overrides.keys()
    for key, value in config.items():
        about_size = re.search("pad|size|aspect|crop", key)
        if (
            value
            and key not in _HONOURED | _IRRELEVANT
            and not key.startswith("_")
            and not (about_size and geometry_given)
        ):
            raise _Refused(
                f"{key!r} is not a step of clbridge. Remove it if the model can do without."
            )

    def needed(key: str) -> Any:
        if key not in config:
            raise _Refused(f"it has no {key!r}, and the defaults of {name} are not known. Add it.")
        return config[key]

    fields: Fields = {
        "scale": config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    }
    if config.get("do_normalize", True):
        fields |= {"mean": needed("image_mean"), "std": needed("image_std")}
    if config.get("do_flip_channel_order"):  # The last step.
        fields = _reversed(fields) | {"channels": "bgr"}
    fields |= _filter("resample", _PILLOW.get(needed("resample"), config["resample"]), overrides)
    if _OWN_FILTER.fullmatch(family) and "antialias" not in overrides:
        raise _Refused(f"{name} has a filter of its own. Pass antialias= to use one of clbridge's.")
    fields["antialias"] = not _ALIASING.fullmatch(family)
    if geometry_given:
        return fields
    # Some classes resize in a way of their own, with nothing in the file to show it.
    size = needed("size")
    plain = isinstance(size, Mapping) and size.get("width") and not config.get("do_center_crop")
    if not defaults and not plain:
        raise _Refused(
            f"what {name} does with this 'size' is not known. Pass width=, height=, fit= and any "
            "crop_fraction=."
        )
    return fields | _geometry(config, family) | {"align": "center-floor"}


def _without_idle_padding(config: Fields) -> Fields:
    """Drop the keys for padding if the size is fixed, and leaves nothing to pad."""
    key = "crop_size" if config.get("do_center_crop") else "size"
    size = _size(config, key, square=config.get("default_to_square", True)) if key in config else {}
    multiple = config.get("size_divisor") or config.get("size_divisibility") or 1
    if (
        size.keys() != {"width", "height"}
        or any(side % multiple for side in size.values())
        or (config.get("pad_size") and _size(config, "pad_size", square=True) != size)
    ):
        return config
    return {key: value for key, value in config.items() if key not in _PADDING}


def _as_detr_reads_it(config: Fields) -> Fields:
    """Older files have the two edges as plain numbers. Its padding only evens out a batch."""
    config = {key: value for key, value in config.items() if key != "do_pad"}
    longest = config.pop("max_size", None)
    if isinstance(config["size"], int):
        config["size"] = {"shortest_edge": config["size"], "longest_edge": longest or 1333}
    return config


def _geometry(config: Fields, family: str) -> Fields:
    cure = "Pass width=, height= and fit= to choose a size."
    if not config.get("do_resize", True):
        raise _Refused(f"'do_resize' is off, so the tensor's size is the picture's. {cure}")
    size = _size(config, "size", square=config.get("default_to_square", True))
    crop = _size(config, "crop_size", square=True) if config.get("do_center_crop") else None
    if family == "convnext":
        side = size["shortest_edge"]
        crop = {"width": side, "height": side}
        size = crop if side >= 384 else {"shortest_edge": int(side / config["crop_pct"])}
    elif "crop_pct" in config:
        raise _Refused(f"'crop_pct' is understood only for ConvNeXt's processor. {cure}")

    # Other processors read a longest edge in ways of their own.
    edges = size.keys() - ({"longest_edge"} if family == "detr" else set()) == {"shortest_edge"}
    if edges and not crop and config.get("ensure_multiple_of", 1) == 1:
        return size
    if size.keys() == {"width", "height"}:
        fit, cover, crop = "stretch", (size["width"], size["height"]), crop or size
    elif size.keys() == {"shortest_edge"} and crop and crop["width"] == crop["height"]:
        fit, cover = "crop", (size["shortest_edge"],) * 2
    else:
        raise _Refused(f"'size' {size} is not a way in which clbridge resizes. {cure}")
    if any(side % config.get("ensure_multiple_of", 1) for side in cover):
        raise _Refused(f"'ensure_multiple_of' would change 'size'. {cure}")
    width, height = crop["width"], crop["height"]
    fraction = width / cover[0]
    if math.floor(width / fraction) < cover[0]:  # The division rounded the wrong way.
        fraction = math.nextafter(fraction, 0)
    if fraction > 1 or math.floor(height / fraction) != cover[1]:
        raise _Refused(f"'crop_size' {crop} is not one fraction of 'size' {size}. {cure}")
    return {"width": width, "height": height, "fit": fit, "crop_fraction": fraction}


def _size(config: Fields, key: str, *, square: bool) -> Fields:
    value = config[key]
    if isinstance(value, Mapping):
        sides = {name: length for name, length in value.items() if length is not None}
    elif isinstance(value, list | tuple) and len(value) == 2:
        sides = dict(zip(("height", "width"), value, strict=True))
    else:
        sides = {"width": value, "height": value} if square else {"shortest_edge": value}
    return {name: integer(repr(key), length, 1) for name, length in sides.items()}
