"""Other people's detectors. The picture is 1280x720 and stretched, and its one box is known."""

import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from clbridge.cli.run import drawing
from tests.support.models import model

BOX = [320, 180, 960, 540]
CORNERS, CENTRED = np.float32([160, 160, 480, 480]), np.float32([320, 320, 320, 320])
NAMES = "{0: 'cat', 1: 'dog'}"


def detector(outputs, **metadata):
    """A model whose outputs are these arrays, whatever the picture."""
    declared = ", ".join(f"float{list(x.shape)} {name}" for name, x in outputs.items())
    body = " ".join(f"{name} = Identity({name}_values)" for name in outputs)
    graph = model(f"(float[1, 3, 640, 640] x) => ({declared}) {{ {body} }}")
    for name, x in outputs.items():
        graph.graph.initializer.append(
            onnx.numpy_helper.from_array(np.float32(x), f"{name}_values")
        )
    onnx.helper.set_model_props(graph, metadata)
    return graph


def rows(*given, count=300, rest=0.0):
    array = np.empty((1, count, len(given[0])))
    array[:] = rest
    array[0, : len(given)] = given
    return array


def yolov8(*given):
    return {"output0": rows(*given).swapaxes(1, 2)}


@pytest.fixture
def run(command, tmp_path, monkeypatch):
    """Gives the detections as (class, box), and standard error. After a failure they are None."""
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (1280, 720)).save("photo.png")

    def run(network, *flags, photo="photo.png"):
        if isinstance(network, onnx.ModelProto):
            onnx.save(network, network := "model.onnx")
        status, out, err = command("run", network, photo, "--task=detect", "--json", *flags)
        assert status == (0 if out else 1)
        found = out and json.loads(out)["detections"]
        return [(d["index"], [round(n) for n in d["box"]]) for d in found] if out else None, err

    return run


RT_DETR = {"output0": rows([0.5, 0.5, 0.5, 0.5, 0.9, 1])}
FINAL = {"output0": rows([*CORNERS, 0.9, 1])}
YOLOX = rows([-0.5, -0.5, 0, 0, 0, 0, 0], count=8400)
YOLOX[0, 8000 + 10 * 20 + 10] = 0, 0, np.log(10), np.log(10), 0.9, 0, 1
QUERIES = rows([0.5] * 4, rest=0.1)


@pytest.mark.parametrize(
    ("outputs", "metadata", "head", "index"),
    [
        (RT_DETR, {"head": "RTDETRDecoder", "end2end": "True"}, "rtdetr", 1),
        ({"output0": rows([0.5] * 4 + [0, 0, 0.9])}, {"head": "RTDETRDecoder"}, "rtdetr", 2),
        (FINAL, {"end2end": "True", "names": NAMES}, "yolov10", 1),
        (FINAL, {"end2end": "False", "args": "{'batch': 1, 'nms': True}"}, "yolov10", 1),
        (yolov8([*CENTRED, 0, 0.9]), {"end2end": "False"}, "yolov8", 1),
        ({"output0": rows([*CENTRED, 0.9, 0, 1])}, {"names": NAMES}, "yolov5", 1),
        ({"y": rows([*CENTRED, 0.9, 0, 1], count=25200)}, {}, "yolov5", 1),
        ({"y": YOLOX}, {}, "yolox", 1),
        ({"y": rows([*CENTRED, 0.9, 0, 1], count=25200).swapaxes(1, 2)}, {}, "yolov5", 1),
        ({"y": rows([*CENTRED, 0, 0.9], count=8400)}, {"names": NAMES}, "yolov8", 1),
        (yolov8([*CENTRED, 0, 0.9]), {"args": "{'nms': False, 'agnostic_nms': True}"}, "yolov8", 1),
        ({"b": rows(CORNERS), "s": rows([0.9, 0, 0]).swapaxes(1, 2)}, {}, "boxes", 0),
        ({"b": rows(CORNERS), "s": rows([0.1, 0.9], rest=[1, 0])}, {}, "ssd --no-normalized", 1),
        ({"pred_boxes": QUERIES, "logits": rows([-9, 3, -9], rest=-9)}, {}, "rtdetr", 1),
        ({"dets": QUERIES, "labels": rows([-9, 3, -9], rest=-9)}, {}, "rfdetr", 1),
        ({"pred_boxes": QUERIES, "logits": rows([0, 9, 0], rest=[0, 0, 9])}, {}, "detr", 1),
        ({"boxes": rows(CORNERS), "scores": rows([0.9, 0.1])}, {}, "boxes", 0),
        ({"b": rows(CORNERS / 640), "s": rows([0.9, 0.3, 0])}, {}, "boxes --normalized", 0),
        ({"boxes": rows(CORNERS / 640), "scores": rows([0.1, 0.9], rest=[1, 0])}, {}, "ssd", 1),
        (
            yolov8([*CENTRED, 0.9, 50, 60, 70, 80]),
            {"task": "pose", "kpt_shape": "[2, 2]", "names": "{0: 'person'}"},
            "yolov8",
            0,
        ),
    ],
)
def test_the_head_is_told_from_the_model(run, outputs, metadata, head, index):
    network = detector(outputs, **metadata)
    note = f"clbridge run: reading the outputs as --head {head}.\n"
    assert run(network) == ([(index, BOX)], note)
    assert run(network, "--head", *head.split()) == ([(index, BOX)], "")


@pytest.mark.parametrize("fit", ["stretch", "letterbox"])
def test_coordinates_from_0_to_1_need_a_flag_and_get_a_note(run, fit):
    network = detector(yolov8([0.5, 0.5, 0.5, 0.5, 0, 0.9]))
    assert "pass --normalized" in run(network, "--fit", fit)[1]
    found, err = run(network, "--fit", fit, "--normalized")
    assert found == [(1, BOX if fit == "stretch" else [320, 40, 960, 680])]
    assert "pass" not in err


@pytest.mark.parametrize(
    ("outputs", "metadata", "flags", "advice"),
    [
        (RT_DETR, {"head": "RTDETRDecoder"}, "--head yolov10", "looks like --head rtdetr"),
        (RT_DETR, {}, "--head yolov10", "--head rtdetr expects"),
        (RT_DETR, {}, "", "Pass --head"),
        (FINAL, {}, "--head rtdetr", "should run from 0 to 1"),
        ({"boxes": rows(CORNERS), "scores": rows([0, 0.9])}, {}, "--head ssd", "--no-normalized"),
        ({"boxes": rows(CENTRED), "scores": rows([0, 0.9])}, {}, "", "end before they start"),
        (RT_DETR, {}, "--head yolov10 --normalized", "end before they start"),
        ({"y": rows([0.5] * 4 + [0.1, 0.9])}, {"head": "RTDETRDecoder"}, "", "export the model"),
        (yolov8([*CENTRED, 0, 0.9, 0]), {"names": NAMES}, "", "metadata is 2"),
        ({**FINAL, "protos": np.zeros((1, 32, 2, 2))}, {}, "--tensor output0", "make masks"),
        ({"y": rows([*CENTRED, 0.9, 0.8])}, {}, "--head yolov10", "not whole numbers"),
        (yolov8([*CENTRED, 0.9, 50, 60]), {}, "", "scores are above 1"),
        (yolov8([*CENTRED, 0.9, 0.7]), {"task": "obb"}, "", "Rotated boxes"),
        (yolov8([*CENTRED, 0, 0.9]), {}, "--score 50", "pass --score 0.5"),
        (yolov8([*CENTRED, 0, 0.1]), {}, "", "nothing scored above --score 0.25"),
        (yolov8([*CENTRED, 0, 0.9]), {"names": NAMES}, "--classes dgo", "Pass indices below 2"),
        (yolov8([*CENTRED, 0, 0.9]), {}, "--classes 2", "not one of the model's classes"),
        (yolov8([*CENTRED, 0, 0.9]), {}, "--labels three.txt", "3 labels, but the model has 2"),
        (FINAL, {"end2end": "True", "names": NAMES}, "--labels three.txt", "3 labels"),
        (FINAL, {}, "--head yolov10 --labels three.txt", "off by one"),
    ],
)
def test_a_doubtful_answer_names_the_flag(run, outputs, metadata, flags, advice):
    Path("three.txt").write_text("background\ncat\ndog\n")
    assert advice in run(detector(outputs, **metadata), *flags.split())[1]


def test_a_picture_with_no_boxes_does_not_decide_their_units(command, tmp_path):
    graph = """(float[1, 3, 640, 640] x) => (float[1, 1, 4] boxes, float[1, 1, 2] scores)
        <float[1, 1, 4] b = {160, 160, 480, 480}, float[1, 1, 2] s = {0, 0.9}> {
        m = ReduceMax<keepdims = 0>(x)  boxes = Mul(b, m)  scores = Mul(s, m) }"""
    onnx.save(model(graph), tmp_path / "model.onnx")
    for colour in "black", "white":
        Image.new("RGB", (1280, 720), colour).save(tmp_path / f"{colour}.png")
    assert str(BOX) in command("run", tmp_path / "model.onnx", tmp_path, "--task=detect")[1]


def test_a_background_label_that_shifts_no_name_is_accepted(run):
    Path("labels.txt").write_text("cat\ndog\nno object\n")
    assert run(detector(yolov8([*CENTRED, 0, 0.9])), "--labels=labels.txt")[0] == [(1, BOX)]


@pytest.mark.parametrize("extra", [0, 1, 10])
def test_a_real_detector_with_the_wrong_number_of_labels(run, data, extra):
    names = (data / "models" / "coco_labels.txt").read_text().splitlines()
    Path("labels.txt").write_text("\n".join(["background"] * extra + names))
    flags = "--head=fastestdet", "--channels=bgr", "--labels=labels.txt"
    photo = data / "photos" / "chelsea.png"
    found, err = run(data / "models" / "fastestdet.onnx", *flags, photo=photo)
    if extra:
        assert found is None
        assert f"{80 + extra} labels, but the model has 80 classes" in err
    else:
        assert (names[found[0][0]], err) == ("cat", "")


def test_yunet_with_the_wrong_pixels_gets_a_hint(run, data):
    found, err = run(data / "models" / "yunet_n_320_320.onnx", photo=data / "photos/astronaut.png")
    assert found == []
    assert "--channels bgr --scale 1" in err


def test_the_model_and_the_picture_swapped(run):
    onnx.save(detector(FINAL), "model.onnx")
    assert "as in: clbridge run model.onnx photo.png" in run("photo.png", photo="model.onnx")[1]


@pytest.mark.parametrize("classes", ["1", "Dog", "dog, 1"])
def test_other_classes_are_dropped_and_do_not_use_up_the_limit(run, classes):
    network = detector(yolov8([50, 50, 20, 20, 0.9, 0], [*CENTRED, 0, 0.5]), names=NAMES)
    assert run(network, "--classes", classes, "--limit", 1)[0] == [(1, BOX)]


def test_captions_do_not_cover_one_another_and_the_strongest_box_is_on_top(monkeypatch):
    places, caption = [], drawing.Canvas._caption
    monkeypatch.setattr(
        drawing.Canvas, "_caption", lambda *given: (places.append(given[3]), caption(*given))
    )
    canvas = drawing.Canvas(np.zeros((300, 400, 3), np.uint8))
    boxes = [[100 - 3 * n, 50 + 2 * n, 300 - 3 * n, 250 + 2 * n] for n in range(6)]
    canvas.boxes([(f"thing {n}", {"index": n, "box": box}) for n, box in enumerate(boxes)])
    assert len(places) == 6
    for a, b in itertools.combinations(places, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    assert (canvas.picture[250, 100:300] == drawing.colour(0)).all()


def test_mask_prototypes_with_their_channels_last(run):
    head = rows([*CENTRED, *[0] * 79, 0.9, *[0.5] * 32], count=8400).swapaxes(1, 2)
    assert run(detector({"output0": head, "output1": np.zeros((1, 80, 80, 32))}))[0] == [(79, BOX)]


def test_oriented_boxes_are_not_taken_for_another_class(run):
    head = rows([*CENTRED, 0.9, *[0] * 15], count=336).swapaxes(1, 2)
    head[0, -1] = np.linspace(-0.7, 2.3, 336)
    found, err = run(detector({"output0": head}))
    assert found is None and "oriented boxes" in err and "--head yolov8" in err


@pytest.mark.parametrize("count", [0, 1])
def test_rows_that_start_with_the_images_index(run, count):
    table = np.float32([[0, *CORNERS, 3, 0.9]])[:count]
    assert run(detector({"output": table}))[0] == [(3, BOX)] * count


def test_a_guessed_head_whose_boxes_make_no_sense_stops_the_command(run):
    found, err = run(detector(yolov8([0.5, 0.5, 0.5, 0.5, 0.9])))
    assert found is None and "fit no head well" in err and "--normalized" in err
