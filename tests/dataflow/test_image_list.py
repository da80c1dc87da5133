import unicodedata

import pytest

from tests.support.pictures import encode, picture, write
from towerflow import dataset

NAMES = ["cats/one.jpg", "my pets/a, b; c 2.JPG", "café/3.png"]
A, B, C = NAMES


@pytest.fixture(autouse=True)
def images():
    """An image's height says which it is."""
    for number, name in enumerate([*NAMES, "bare", "#1.jpg"]):
        write(name, encode(picture(8 + number)))


def read(content, **keywords):
    file = write("list.txt", content.encode() if isinstance(content, str) else content)
    return [(len(image) - 8, label) for image, label in dataset.ImageList(file, shuffle=False, **keywords)]


@pytest.mark.parametrize(
    "content",
    [
        f"{A} 3\n{B} 0\n{C} 12\n",
        f"{A} 3.000e+00\n{B} 0\n{C} 1.200e+01",
        f"{A}\t3\n{B},0\n{C} ; 12",
        f'\ufeffpath,label\r\n{A},3\r\n\r\n"{B}",0\r\n,\r\n{C},12,\r\n\x1a',
        f'"file name";"class"\r"{A}";"3"\r"{B}";"0"\r"{C}";"12"\r',
        f"sep=;\nExport 2024\nBild;Klasse\n{A};3.0\n{B};0\nBild;Klasse\n{C};012\n",
        f"# made by hand\n  {A}   3  # a cat\n# old.jpg 1\n{B} 0\n./{C} 12\n",
        f',path,split,label\n0,{A},train,3\n1,"{B}",,0\n2,{C},val,12\n',
        f"\tlabel\timage_path\n0\t3\t{A}\n1\t0\t{B}\n2\t12\t{C}\n",
        f'mask_path,image_path,x,y,category,label\nbare,{A},7,7,a,3\nbare,"{B}",7,7,a,0\nbare,{C},7,7,a,12',
        f'label,image\n3,{A}\n0,"{B}"\n12,{C}\n',
        f"{A} 3\n{B} 0\n{C} 12\n".replace("/", "\\"),
        unicodedata.normalize("NFD", f"{A} 3\n{B} 0\n{C} 12\n"),
        f"{A}\t3\r\n{B}\t0\r\n{C}\t12\r\n".encode("utf-16"),
        f"{A}\t3\r\n{B}\t0\r\n{C}\t12\r\n".encode("utf-16-le"),
        f"{A};3\n{B};0\n{C};12\n".encode("cp1252"),
    ],
)
def test_a_list_however_it_was_saved(content):
    assert read(content) == [(0, 3), (1, 0), (2, 12)]


def test_odd_paths_and_a_root(tmp_path):
    assert read(f"bare 1\n#1.jpg 2\n{tmp_path / A} -1") == [(3, 1), (4, 2), (0, -1)]
    assert read("one.jpg 5", root="cats") == [(0, 5)]


def test_labels_may_be_names():
    content = f'path label\n{A} sea lion\n{B} "ant, red"\n{C} sea lion'
    assert read(content) == [(0, 1), (1, 0), (2, 1)]
    assert read(content, classes=["bee", "sea lion", "ant, red"]) == [(0, 1), (1, 2), (2, 1)]
    assert read(f"{A} 1", classes=["bee", "ant"]) == [(0, 1)]
    assert read(f"{A},Room #2\n{C},Room #1") == [(0, 1), (2, 0)]
    assert read(f"{A} 2", classes=["1", "2", "3"]) == [(0, 1)]
    with pytest.raises(ValueError, match="line 1: '0' is not among the classes"):
        read(f"{A} 0", classes=["1", "2", "3"])
    with pytest.raises(ValueError, match="line 3: 'ant, red' is not among the classes"):
        read(content, classes=["sea lion"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{A} 1\n\n{C}\n", "line 3: .* has no label"),
        (f"{A}\n{C} 1\n", "line 1: .* has no label"),
        (f"{A} 1\n{C} l\n", "line 2: the label 'l' is no number"),
        (f"{A} 1.5\n", "line 1: the label '1.5' is not a whole number"),
        (f"{A},1,2\n", "line 1: .* more than a path and a label"),
        (f"{A} 1 2\n", "line 1: .* more than a path and a label"),
        (f"{A} 1\nTotal 1\n", "line 2: 'Total 1' names no image"),
        (f"id,path\n0,{A}\n", "line 2: .* but no labels"),
        (f",0,1\n0,{A},3\n", "line 2: a row number comes before the path"),
        (f"left_path,right_path,label\n{A},{C},3\n", "line 1: several columns may be meant"),
        ("path,label\n", "lists no images"),
        ("", "lists no images"),
        (f"{A} 1\ngone.jpg 2\n", r"gone\.jpg cannot be read \(No such file"),
    ],
)
def test_a_wrong_list_is_explained(content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_names_that_differ_only_in_their_spelling(capsys):
    assert read(f"{A} caf\u00e9\n{B} cafe\u0301\n{C} Café") == [(0, 1), (1, 1), (2, 0)]
    assert "both 'café' and 'Café'" in capsys.readouterr().out


def test_missing_files_can_be_skipped():
    assert read(f"gone.jpg 2\n{A} 1\n", on_error="skip") == [(0, 1)]
