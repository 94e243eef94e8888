"""Label files, as people and tools save them."""

import json
import unicodedata
from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco

from segexport.errors import LabelError
from segexport.labels import Label, read_labels
from segexport.labels.parsing import read_yaml
from segexport.labels.rasterize import build_index_map, downsample_masks, rasterize_label

RECTANGLE_LINE = "1 0.25 0.25 0.75 0.25 0.75 0.5 0.25 0.5"
POLYGON = [20.0, 10.0, 60.0, 10.0, 60.0, 20.0, 20.0, 20.0]
COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "caf\xe9") for form in ("NFC", "NFD"))


def write_files(files):
    """Write each file's text or bytes, or an 80x40 image for None."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            cv2.imwrite(name, np.zeros((40, 80), np.uint8))
        else:
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def create_yolo_dataset(settings, label=RECTANGLE_LINE, directory="images"):
    labels = directory.replace("images", "labels")
    write_files({"set/data.yaml": settings, f"set/{labels}/a.b.txt": label})
    write_files({f"set/{directory}/a.b.jpg": None, f"set/{directory}/unlabelled.PNG": None})
    return read_labels(Path("set/data.yaml"))


@pytest.mark.parametrize(
    ("settings", "label", "directory"),
    [
        ("val: images\nnames: [no, 007]", RECTANGLE_LINE, "images"),
        (
            "\ufeffval: images\r\nnames:\r\n  1: '007'\r\n  0: no\r\n",
            f"\ufeff\r\n{RECTANGLE_LINE} \r\n\r\n",
            "images",
        ),
        (
            "val: ../valid/images\nnc: 2\nnames: ['no', '007']",
            RECTANGLE_LINE.replace(" ", "\t"),
            "valid/images",
        ),
        (
            "path: C:\\me\nval: [images\\val]\nnames: [no, 007]",
            f"1.0{RECTANGLE_LINE[1:]}\r{RECTANGLE_LINE}",
            "images/val",
        ),
        ("path: d\nvalid: images\nnames: [no, 007]".encode("utf-16"), RECTANGLE_LINE, "d/images"),
    ],
)
def test_yolo_variants_give_equal_labels(settings, label, directory):
    dataset = create_yolo_dataset(settings, label, directory)
    assert dataset.names == ["no", "007"]
    assert [sample.labels for sample in dataset.samples] == [[Label("007", [POLYGON])], []]


def test_cvats_list_of_images():
    write_files({"set/train.txt": "data/images/train/a.b.jpg\r\n"})
    [sample] = create_yolo_dataset(
        "path: .\ntrain: train.txt\nnames: {0: a, 1: b}", directory="images/train"
    ).samples
    assert sample.labels == [Label("b", [POLYGON])]


@pytest.mark.parametrize(
    ("image", "file"),
    [
        ("images/a.jpg", "labels/a.TXT"),
        ("images/a.jpg", "labels/a.jpg.txt"),
        ("images/IMG.JPG", "labels/img.txt"),
        ("images/a.jpg", "images/a.Txt"),
        ("Images/Day/a.jpg", "Labels/day/a.txt"),
        (f"images/{COMPOSED}/{COMPOSED}.jpg", f"labels/{DECOMPOSED}/{DECOMPOSED}.txt"),
        (f"images/{DECOMPOSED}.jpg", f"labels/{COMPOSED}.txt"),
    ],
)
def test_a_label_file_is_found_in_any_case_and_unicode_form(image, file, caplog):
    write_files({"data.yaml": "val: images\nnames: [a, b]", image: None, file: RECTANGLE_LINE})
    [sample] = read_labels(Path("data.yaml")).samples
    assert sample.labels == [Label("b", [POLYGON])]
    assert not caplog.text


def test_an_image_never_takes_the_label_file_of_another():
    write_files({"data.yaml": "val: images\nnames: [a, b]", "labels/a.jpg.txt": RECTANGLE_LINE})
    write_files({"images/a.jpg": None, "images/a.jpg.png": None})
    samples = read_labels(Path("data.yaml")).samples
    assert {sample.path.name: len(sample.labels) for sample in samples} == {
        "a.jpg": 0,
        "a.jpg.png": 1,
    }


def test_unpaired_images_and_label_files_are_counted(caplog):
    write_files(
        {f"set/labels/{name}.txt": "" for name in ("b", "day/c", "classes", "._a.b", "empty")}
    )
    write_files({"set/images/empty.jpg": None})
    dataset = create_yolo_dataset(
        "val: images\nnames: [a, b]", f"{RECTANGLE_LINE}\n{RECTANGLE_LINE}"
    )
    assert [path.name for path in dataset.unlabelled_images] == ["unlabelled.PNG"]
    assert [path.name for path in dataset.orphaned_label_files] == ["b.txt", "c.txt"]
    for message in (
        "count as empty: 1, such",
        "which are skipped: 2, such",
        "lines, which are skipped: 1.",
    ):
        assert message in caplog.text


@pytest.mark.parametrize(
    ("paths", "directory"),
    [
        ("train: C:/Users/me/x/train/images\nval: C:/Users/me/x/valid/images", "valid/images"),
        ("val: D:\\my data\\images\\val\\", "images/val"),
        ("val: /content/drive/MyDrive/x/valid/images", "valid/images"),
        ("path: /content/x\ntrain: train/images\nval: images", "images"),
        ("path: ../datasets/x\nval: images/val", "x/images/val"),
        ("path: C:/x\ntrain: C:/x/images\nval: C:/x/images", "images"),
    ],
)
def test_paths_from_another_machine_are_found_beside_the_file(paths, directory, caplog):
    dataset = create_yolo_dataset(f"{paths}\nnames: [a, b]", directory=directory)
    assert dataset.samples[0].path == Path("set", directory, "a.b.jpg")
    assert f"so {Path('set', directory)} is used" in caplog.text


@pytest.mark.parametrize("paths", ["val: C:\\x\\v", "train: C:/x/t/images\nval: C:/x/v/images"])
def test_a_path_that_is_not_there_or_could_be_another_split_names_the_option(paths):
    with pytest.raises(LabelError, match=r"val: C:/x/v\S* does not exist.*--images"):
        create_yolo_dataset(f"{paths}\nnames: [a, b]")
    assert len(read_labels(Path("set/data.yaml"), Path("set/images")).samples) == 2


def test_a_list_of_paths_from_another_machine(caplog):
    write_files({"set/val.txt": "/content/x/images/a.b.jpg"})
    [sample] = create_yolo_dataset("val: val.txt\nnames: [a, b]").samples
    assert sample.labels
    assert "found beside it: 1" in caplog.text
    write_files({"set/val.txt": "/x/images/a.b.jpg\n/y/images/a.b.jpg"})
    with pytest.raises(LabelError, match="line 2"):
        read_labels(Path("set"))


def test_a_count_of_classes_generates_or_checks_their_names(caplog):
    assert create_yolo_dataset("val: images\nnc: 2").names == ["class0", "class1"]
    create_yolo_dataset("val: images\nnc: 3\nnames: [a b, c]")
    assert "nc: 3, but 2 names" in caplog.text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("val: images\nnames: [a, b]\nkpt_shape: [2, 2]", "keypoints"),
        ("val: {a: images}\nnames: [a, b]", "list of them"),
        ("val: images\nnc: 99999999999", "needs names"),
        (f"val: images\nnames:\n  ? {'9' * 5000}\n  : a", "needs names"),
        (f"val: {'a' * 5000}\nnames: [a, b]", "does not exist"),
        ('val: "a\\0"\nnames: [a, b]', "does not exist"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(LabelError, match=cause):
        create_yolo_dataset(settings)


def create_alias_bomb(template):
    lines = (f"a{n + 1}: &a{n + 1} {template.replace('@', f'*a{n}')}" for n in range(40))
    return "\n".join(["a0: &a0 {b: c}", *lines])


@pytest.mark.parametrize("as_text", [True, False])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (create_alias_bomb("[@, @]"), "aliases"),
        (create_alias_bomb("{<<: [@, @]}"), "aliases"),
        ("a: &a [*a]", "nested too deeply"),
        ("a: " + "[" * 40 + "]" * 40, "nested too deeply"),
        ("a:\n" + "- " * 100_000, "nested too deeply"),
        ('a: "\\UFFFFFFFF"', "not valid YAML"),
        ("", "map of settings"),
    ],
    ids=lambda value: value[:30],
)
def test_yaml_that_expands_or_nests_without_bound_is_refused(text, cause, as_text):
    write_files({"a.yaml": text})
    with pytest.raises(LabelError, match=cause):
        read_yaml(Path("a.yaml"), as_text)


def test_plain_aliases_are_read():
    write_files({"a.yaml": "a: &a {b: [1, 2]}\nc: {<<: *a}"})
    assert read_yaml(Path("a.yaml"), as_text=False) == {"a": {"b": [1, 2]}, "c": {"b": [1, 2]}}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 0.1 0.1 0.2 0.2 0.3", "5 numbers"),
        (f"7{RECTANGLE_LINE[1:]}", "class 7"),
        ("0 10 10 20 10 20 20", "from 0 to 1"),
        ("0 nan 0 1 0 1 1", "from 0 to 1"),
        (RECTANGLE_LINE.replace(".", ","), "0,25"),
    ],
)
def test_a_bad_line_is_reported_with_its_file_and_number(line, cause):
    with pytest.raises(LabelError, match=rf"a\.b\.txt, line 3: .*{cause}"):
        create_yolo_dataset("val: images\nnames: [a, b]", f"{RECTANGLE_LINE}\n\n{line}")


def create_coco_dataset(*annotations, **sections):
    content = {
        "images": [{"id": "7", "file_name": "C:\\photos\\a.jpg", "width": 80, "height": 40}],
        "categories": [{"id": 0, "name": "parts"}, {"id": 90, "name": "nut"}],
        "annotations": [{"image_id": 7, "category_id": 90} | fields for fields in annotations],
    } | sections
    write_files(
        {"images/val/a.jpg": None, "annotations/instances_val.json": "\ufeff" + json.dumps(content)}
    )
    return read_labels(Path("annotations/instances_val.json"))


def test_coco_polygons_and_both_kinds_of_rle():
    expected = np.zeros((40, 80), np.uint8, order="F")
    expected[10:20, 20:60] = 1
    compressed = {"size": [40, 80], "counts": coco.encode(expected)["counts"].decode()}
    uncompressed = {"size": [40, 80], "counts": [810, *[10, 30] * 39, 10, 820]}
    shapes = [
        {"segmentation": [POLYGON]},
        {"segmentation": compressed},
        {"segmentation": uncompressed, "iscrowd": 1},
    ]
    [sample] = create_coco_dataset(*shapes).samples
    assert [(label.name, label.is_crowd) for label in sample.labels] == [("nut", False)] * 2 + [
        ("nut", True)
    ]
    for label in sample.labels:
        assert np.array_equal(rasterize_label(label, 40, 80), expected * 255)
        assert label.get_box() == (20, 10, 60, 20)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"category_id": 3}, "category_id 3"),
        ({"segmentation": {"size": [1, 1]}}, "RLE"),
        *(({"segmentation": {"size": [40, 80], "counts": c}}, "add up") for c in ("", "5", [9])),
        ({"segmentation": {"size": [40, 80], "counts": "zzzz"}}, "character"),
        ({"segmentation": {"size": [40, 80], "counts": [1.5, 3198.5]}}, "list of numbers"),
        ({"segmentation": {"size": [80, 40], "counts": [0, 3200]}}, r"its image is \[40, 80"),
        *(({"segmentation": s}, "polygon must be numbers") for s in ("123456", [[10**400] * 6])),
        ({"segmentation": [[1, 1, 1e9, 1, 5, 5]]}, "in pixels"),
        ({"bbox": [1, 1, float("nan"), 1]}, "bbox must be numbers"),
        *(({"bbox": box}, "width and height") for box in ([1, 2, 3], [9, 9, -5, 5])),
        ({"iscrowd": 0.5}, "iscrowd"),
        ({"image_id": [7]}, "an id is"),
    ],
)
def test_a_bad_annotation_is_reported(change, cause):
    with pytest.raises(LabelError, match=rf"annotations\[1\]: .*{cause}"):
        create_coco_dataset({"segmentation": [POLYGON]}, {"segmentation": [POLYGON]} | change)


def test_coco_variants_give_equal_labels():
    write_files({f"images/val/day/{DECOMPOSED}.JPG": None})
    image = {"id": 7.0, "file_name": f"/me/day/{COMPOSED}.jpg", "width": "80.0", "height": 40.0}
    categories = [{"id": "90", "name": "nut"}, {"id": 10, "name": "bolt"}]
    dataset = create_coco_dataset({"segmentation": POLYGON}, images=[image], categories=categories)
    assert dataset.names == ["bolt", "nut"]
    assert dataset.samples[0].labels == [Label("nut", [POLYGON])]


IMAGE = {"id": 7, "file_name": "left/a.jpg", "width": 80, "height": 40}


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"categories": [{"id": 90, "name": name} for name in "ab"]}, "used twice"),
        ({"categories": [{"id": 90, "name": None}]}, "must be text"),
        ({"images": [IMAGE, IMAGE | {"id": 8, "file_name": "right/a.jpg"}]}, "both resolve to"),
        *(({"images": [IMAGE | {"width": n}]}, "not the size") for n in (0, 80.5, 1e12)),
        ({"images": [IMAGE | {"width": float("inf")}]}, "must be numbers"),
    ],
)
def test_a_bad_coco_section_is_reported(sections, cause):
    with pytest.raises(LabelError, match=cause):
        create_coco_dataset({"segmentation": [POLYGON]}, **sections)


@pytest.mark.parametrize(
    "fields",
    [
        {"segmentation": {"size": [40, 80], "counts": [3200]}, "area": 0},
        {"segmentation": {"size": [40, 80], "counts": "PT3"}, "iscrowd": 1},
        # An empty mask, as CVAT's library writes it back.
        {"segmentation": [], "area": 0.0, "bbox": [0.0, 0.0, 0.0, 0.0], "iscrowd": 0},
        {"segmentation": [], "area": 12.0, "bbox": [1.0, 1.0, 3.0, 4.0]},
        {"segmentation": None},
        {"segmentation": [[]]},
        {"segmentation": [[5, 5, 9, 9]]},
        {"segmentation": [[5, 5, 5, 5, 5, 9]]},
        {},
    ],
)
def test_an_annotation_without_a_mask_is_counted_and_skipped(fields, caplog):
    dataset = create_coco_dataset({"segmentation": [POLYGON]}, fields)
    assert dataset.samples[0].labels == [Label("nut", [POLYGON])]
    assert len(dataset.labels_without_mask) == 1
    assert "Labels without a mask, which are skipped: 1" in caplog.text
    assert "annotations[1]" in caplog.text
    with pytest.raises(LabelError, match=r"None of the 1 labels .* has a mask"):
        create_coco_dataset(fields)


@pytest.mark.parametrize("line", ["0 0.5 0.5 0.2 0.2", "0 0.5 0.1 0.5 0.2 0.5 0.3"])
def test_a_yolo_line_without_a_mask_is_counted_and_skipped(line):
    dataset = create_yolo_dataset("val: images\nnames: [a, b]", f"{RECTANGLE_LINE}\n{line}")
    assert dataset.samples[0].labels == [Label("b", [POLYGON])]
    [location] = dataset.labels_without_mask
    assert location.endswith("a.b.txt, line 2")
    with pytest.raises(LabelError, match="Boxes alone"):
        create_yolo_dataset("val: images\nnames: [a, b]", line)


@pytest.mark.parametrize("directory", ["annotations", "."])
def test_a_directory_with_one_coco_file_is_read_and_one_with_two_is_refused(directory):
    expected = create_coco_dataset({"segmentation": [POLYGON]})
    write_files({"annotations/notes.json": "{}"})
    assert read_labels(Path(directory)).samples == expected.samples
    write_files({"annotations/other.JSON": Path("annotations/instances_val.json").read_bytes()})
    with pytest.raises(LabelError, match=r"several COCO files.*instances_val\.json.*other\.JSON"):
        read_labels(Path(directory))


def test_coco_polygons_in_yolos_units_are_refused():
    with pytest.raises(LabelError, match="from 0 to 1"):
        create_coco_dataset({"segmentation": [[0.2, 0.2, 0.8, 0.2, 0.5, 1]]})


def test_deeply_nested_json_is_refused():
    write_files({"a.json": "[" * 200_000})
    with pytest.raises(LabelError, match="nested too deeply"):
        read_labels(Path("a.json"))


def test_smaller_instances_lie_on_top_in_the_index_map():
    small, large = ([4, 4, n, 4, n, n, 4, n] for n in (8, 16))
    masks = downsample_masks(
        [rasterize_label(Label("a", [polygon]), 16, 16) for polygon in (small, large)], (16, 16), 4
    )
    assert masks.sum((1, 2)).tolist() == [1, 9]
    assert build_index_map(masks).tolist() == [
        [0, 0, 0, 0],
        [0, 1, 2, 2],
        [0, 2, 2, 2],
        [0, 2, 2, 2],
    ]
