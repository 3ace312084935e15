"""Files of class names, as people save them."""

import itertools
import json

import numpy as np
import pytest

from clbridge.cli.run import labels

NAMES = ["rouge é", "vert, clair", "bleu"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "\r\n".join(NAMES) + "\r\n\r\n  \r\n",
        "\r".join(f"{name} " for name in NAMES),
        "\n".join(f'{index},"{name}"' for index, name in enumerate(NAMES)),
        "\n".join(f"{index}\t{name}" for index, name in enumerate(NAMES)),
        "id;name\n;\n" + "".join(f'"{i}";"{name}";\n\n' for i, name in enumerate(NAMES)) + ";;",
        json.dumps({"id2label": dict(reversed(list(enumerate(NAMES))))}, ensure_ascii=False),
        repr(dict(enumerate(NAMES))),
    ],
    ids=["CRLF", "CR", "CSV", "tabs", "spreadsheet", "Hugging Face", "Python"],
)
def test_label_files(tmp_path, text, encoding):
    (tmp_path / "labels").write_bytes(text.encode(encoding))
    assert labels.read(tmp_path / "labels") == NAMES


ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
WESTERN = [["a"], ["cat", "dog"], ["café", "thé"], ["Größe", "Äpfel"], ["maçã", "pão", "œuf"]]
WESTERN += [["€", "-"], ["é", "è", "à", "ù"], ["Größe", "été"]]
OTHERS = [["猫", "犬"], ["人", "自転車", "車"], ["고양이", "개"], ["кот", "пёс"]]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("names", "encoding"),
    [*itertools.product(WESTERN + OTHERS, ENCODINGS), *itertools.product(WESTERN, ["cp1252"])],
)
def test_short_label_files(tmp_path, names, encoding, newline):
    (tmp_path / "labels").write_bytes("".join(name + newline for name in names).encode(encoding))
    notes, ambiguous = [], encoding == "cp1252" and max(map(len, names)) == 1
    found = labels.read(tmp_path / "labels", None, notes.append)
    assert found == names or (ambiguous and notes)
    assert labels.read(tmp_path / "labels", encoding) == names


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("names", WESTERN + OTHERS)
def test_utf_16_with_no_byte_order_mark_is_never_misread(tmp_path, names, encoding):
    (tmp_path / "labels").write_bytes("\n".join([*names, ""]).encode(encoding))
    try:
        assert labels.read(tmp_path / "labels") == names
    except ValueError as error:
        assert "Save them as UTF-8" in str(error)
        assert names in OTHERS or len("".join(names)) < 5


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "are empty"), (bytes(64), "not text"), (np.arange(99.0).tobytes(), "not text")],
    ids=["empty", "zeros", "floats"],
)
def test_files_that_hold_no_labels(tmp_path, content, message):
    (tmp_path / "labels").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        labels.read(tmp_path / "labels")


def test_a_short_file_that_ends_in_control_z(tmp_path):
    (tmp_path / "labels").write_bytes(b"cat\r\ndog\r\n\x1a")
    assert labels.read(tmp_path / "labels") == ["cat", "dog"]


def test_labels_that_only_look_numbered(tmp_path):
    (tmp_path / "labels").write_text("10 km/h\n\n30 km/h\n")
    assert labels.read(tmp_path / "labels") == ["10 km/h", "", "30 km/h"]
    (tmp_path / "labels").write_text("0,a\n1,b\n3,d\n")
    with pytest.raises(ValueError, match="line 3 is '3,d', where class 2"):
        labels.read(tmp_path / "labels")


@pytest.mark.parametrize(
    "text",
    [
        "O,a\n1,b\n2,c",
        "O,a\n1,b",
        "a\n1 b\n2 c",
        "9: a\n1: b\n2: c",
        "a,\nb,1\nc,2",
        "id,x\n,a\n1,b",
    ],
)
def test_a_numbered_file_with_a_bad_first_row(tmp_path, text):
    (tmp_path / "labels").write_text(text)
    with pytest.raises(ValueError, match=r"line 1 is .*, where class 0 should be"):
        labels.read(tmp_path / "labels")


@pytest.mark.parametrize("names", [["none", "1 euro", "2 euro"], ["none", "grade 1", "type 2"]])
def test_numbers_that_belong_to_the_names(tmp_path, names):
    (tmp_path / "labels").write_text("\n".join(names))
    assert labels.read(tmp_path / "labels") == names


@pytest.mark.parametrize("name", ["data.yaml", "labels.txt"])
@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("path: ../ducks\nnc: 1\nnames: [duck]  # one\n", ["duck"]),
        ("# Classes\r\nnames:\r\n  1: b c\r\n  0: a\r\ndownload: |\r\n  x = 1\r\n", ["a", "b c"]),
        ("names:\n- no\n- on\n- 007\n- 1:30\n", ["no", "on", "007", "1:30"]),
    ],
)
def test_yaml(tmp_path, name, text, names):
    (tmp_path / name).write_bytes(text.encode())
    assert labels.read(tmp_path / name) == names


@pytest.mark.parametrize(
    "content",
    [
        ["a", "b"],
        {"b": 1, "a": 0},
        [["b", 1], ["a", 0]],
        [[1, "b"], [0, "a"]],
        {"0": ["n01", "a"], "1": ["n02", "b"]},
        {"categories": [{"id": 1, "name": "b"}, {"id": 0, "name": "a"}]},
    ],
)
def test_json_under_any_name(tmp_path, content):
    (tmp_path / "labels.txt").write_text(json.dumps(content, indent=1))
    assert labels.read(tmp_path / "labels.txt") == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("map.pbtxt", "item {\n  id: 1\n  name: 'cat'\n}\n", "TensorFlow label map"),
        ("map.txt", "# Pets\nitem { id: 1 name: 'cat' }\n", "TensorFlow label map"),
        ("obj.data", "classes = 2\nnames = obj.names\n", "Darknet"),
        ("a.json", '["cat", null]', "the name of class 1 is null"),
        ("a.json", '{"0": "cat", "2": "dog"}', "index 1 is missing"),
        ("a.json", '{"1": "cat", "2": "dog"}', "index 0 is missing"),
        ("a.json", '[\n"cat", // pet\n"dog"]', "line 2 has a comment"),
        ("a.txt", '// Pets\n["cat", "dog"]', "line 1 has a comment"),
        ("a.json", '["cat", "dog"', "line 1 is not valid JSON"),
        ("a.json", '{"hidden_size": "large"}', "no list of names"),
        ("a.json", '{"0": "cat", "0": "dog"}', "index 0 appears twice"),
        ("a.yaml", "names: {0: a, 0: b}", "index 0 appears twice"),
        ("a.yaml", "names: [a, null]", "the name of class 1 is null"),
        ("a.yaml", "nc: 3\nnames: [a, b]", "nc is 3, but there are 2"),
        ("a.yaml", "names: [a, b", "not valid YAML"),
        ("a.yaml", "names: coco.names", "no list of names"),
    ],
)
def test_a_file_that_cannot_be_used_gets_its_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        labels.read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "c,2\na,0\nb,1\n"),
        ("a.txt", "c 2\na 0\nb 1\n"),
        ("a.txt", "- a\n- b\n- c\n"),
        ("a.txt", "2 c\n0 a\n1 b\n"),
        ("a.csv", 'index,mid,display_name\n0,/m/1,"a"\n2,/m/3,c\n1,/m/2,b\n'),
        ("a.csv", "name;r;g;b\na;0;0;0\nb;9;0;0\nc;0;9;0\n"),
        ("a.yml", "a\nb\nc\n"),
        ("a.yml", "b: 1\na: 0\nc: 2\n"),
    ],
)
def test_indices_in_any_column_and_order(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert labels.read(tmp_path / name) == ["a", "b", "c"]


@pytest.mark.parametrize("names", [["[", "'", "]"], ["//", "a"], ["[PAD]", "a"], ["a 1", "a 0"]])
def test_names_that_only_look_like_a_format(tmp_path, names):
    (tmp_path / "labels").write_text("\n".join(names))
    assert labels.read(tmp_path / "labels") == names


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (["кошка", "собака"], "cp1251"),
        (["小猫", "小狗", "自行车", "汽车"], "gbk"),
        (["ねこ", "いぬ", "自転車"], "shift_jis"),
        (["kočka", "pes", "kůň", "zvíře"], "cp1250"),
    ],
)
def test_a_guessed_code_page_is_named_and_can_be_overruled(tmp_path, names, encoding):
    (path := tmp_path / "labels").write_bytes("\r\n".join(names).encode(encoding))
    notes = []
    assert labels.read(path, None, notes.append) == names
    assert len(notes) == 1 and "--labels-encoding" in notes[0]
    assert labels.read(path, encoding, pytest.fail) == names
    with pytest.raises(ValueError, match="klingon is not known"):
        labels.read(path, "klingon")
