"""Lists laid out like those of well-known datasets. Each is read rightly, or refused with the fix."""

import csv
import io
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.pictures import write
from towerflow import dataset
from towerflow.dataflow.dataset.classes import read_classes

FILES = ["p/a.jpg", "q/b.JPEG", "p/c.png"]
A, B, C = FILES


@pytest.fixture(autouse=True)
def images():
    for name in FILES:
        write(name, b"")


def read(content, **keywords):
    images = dataset.ImageList(write("list.txt", content.encode()), shuffle=False, **keywords)
    paths = [os.path.relpath(images.name_of(number)) for number in range(len(images))]
    return paths, [images.classes[label] if images.classes else label for label in images.labels]


def rows(template, labels=(7, 0, 7)):
    """{p} is a path, {s} the same without its suffix, {l} a label, and {n} counts from 1."""
    head, _, row = template.rpartition("\n")
    lines = (row.format(p=p, s=p.split(".")[0], l=labels[n], n=n + 1) for n, p in enumerate(FILES))
    return "\n".join([head, *lines])


NUMBERS_ONLY = {
    "a path with spaces after the label": "{l} {p}",
    "Oxford Pets": "#Image CLASS-ID SPECIES BREED ID\n#ID: 1:37 Class ids\n#images are sorted\n{s} {l} 2 {n}",
    "Stanford Online Products": "image_id class_id super_class_id path\n{n} {l} 1 {p}",
    "a note with commas": "path,label,note\n{p},{l},dark, blurred",
}
ANY_LABEL = {
    "Caffe and DomainNet": "{p} {l}",
    "Places365": "/{p} {l}",
    "FGVC-Aircraft": "{s} {l}",
    "Kaggle": "id,label\n{s},{l}",
    "Kaggle, with suffixes": "id,label\n{p},{l}",
    "Kaggle, with its own heading": "id,breed\n{s},{l}",
    "Kaggle's whales": "Image,Id\n{p},{l}",
    "Kaggle, with more columns": "image_id,patient,target\n{s},x{n},{l}",
    "GTSRB": "Filename;Width;Height;Roi.X1;ClassId\n{p};30;31;5;{l}",
    "mini-ImageNet": "filename,label\n{p},{l}",
    "iNaturalist": "id,category_id,file_name\n{n},{l},{p}",
    "Hugging Face": 'file_name,text,label\n{p},"One line,\\nand ""another""",{l}',
    "pandas": ",path,label\n{n},{p},{l}",
    "pandas, indexed by path": ",label\n{p},{l}",
    "Tiny ImageNet, given a header": "path\tlabel\tx0\ty0\tx1\ty1\n{p}\t{l}\t0\t3\t44\t62",
    "AutoML, given a header": "set,path,label\nTRAIN,{p},{l}",
    "the label first": "label,path\n{l},{p}",
    "the label first, and spaces": "label path\n{l} {p}",
    "the label first, and no suffix": "label,id\n{l},{s}",
    "the label first, and no header": "{l}\t{p}",
    "the label first, under its own heading": "breed,id\n{l},{s}",
    "a label called y": "id,path,y\n{n},{p},{l}",
    "no suffix, and unknown headings": "photo,breed\n{s},{l}",
    "a title of three words": "Our image list\n{p} {l}",
    "a title that sounds like a header": "Image list for the class project\n{p},{l}",
}


@pytest.mark.parametrize(
    ("template", "labels"),
    [
        *(pytest.param(template, [7, 0, 7], id=name) for name, template in (NUMBERS_ONLY | ANY_LABEL).items()),
        *(pytest.param(template, ["tabby cat", "pug", "pug"], id=name) for name, template in ANY_LABEL.items()),
    ],
)
def test_a_known_layout_is_read(template, labels):
    assert read(rows(template, labels).replace("\\n", "\n\n")) == (FILES, labels)


REFUSED = {
    "CUB-200's images": ("{n} {p}", "row numbers"),
    "CUB-200's labels": ("{n} {l}", "lists no images.*Set root"),
    "Kaggle's ImageNet sets": ("{s} {n}", "row numbers"),
    "ImageNet's boxes": ("ImageId,PredictionString\n{s},n0{l} 115 49 448 294", "several values"),
    "Food-101": ("{s}", "no label.*ImageFolder"),
    "Tiny ImageNet": ("{p}\tn0{l}\t0\t3\t44\t62", "names every column"),
    "boxes after spaces": ("{p} n0{l} 0 3 44 62", "several values"),
    "Oxford Pets' parts": ("{s} {l} 2 {n}", "names every column"),
    "CelebA's attributes": ("3\nBald Smiling\n{p} -1  1", "names every column"),
    "CelebA's parts": ("image_id,partition\n{p},{l}", "the column 'partition'"),
    "AutoML": ("TRAIN,{p},{l}", "names every column"),
    "AutoML in a bucket": ("TRAIN,gs://bucket/{p},{l}", "is a URL"),
    "MXNet": ("{n}\t{l}\t{p}", "names every column"),
    "R's row names": ('"path" "kind" "label"\n"{n}" "{p}" "x" {l}', "4 cells, but the header has 3"),
    "a comma in a cell": ("path,note,label\n{p},1,5,{l}", "4 cells, but the header has 3"),
    "a stray quote": ('path,label,note\n{p},{l},"{n} inch', "line 2: a quote is not closed"),
    "one-hot": ("image,MEL,NV\n{p},0.0,1.0", "In the header 'image,MEL,NV'"),
    "DeepFashion In-Shop": ("3\nimage_name item_id evaluation_status\n{p} id_{l} query", "column `label`"),
    "words in unnamed columns": ("image kind source\n{p} pug web", "column `label`"),
    "Imagenette": ("path,noisy_labels_0,noisy_labels_1,is_valid\n{p},n0{l},n01,False", "In the header 'path,noisy"),
    "key points": ("image,x,y\n{p},10,{l}", "column `label`"),
    "key points after spaces": ("image X Y\n{p} 10 {l}", "column `label`"),
    "names after a tab": ("{p}\tcat,dog{l}", "more than a path and a label"),
    "fractions after a comma": ("{p},0.5 0.{l}", "more than a path and a label"),
    "a number and a name": ("{p} {l} cat", "more than a path and a label"),
    "captions": ("file_name,text\n{p},A dog", "the column 'text'"),
    "captions without a header": ("{p} A dog with {n} balls", "captions"),
    "JSON lines": ('{{"file_name": "{p}", "label": {l}}}', "this is JSON"),
    "JSON": ('{{\n"{p}": {l},', "this is JSON"),
    "masks": ("{p} masks/{n}.png", "other files"),
    "pairs": ("{p} p/a.jpg {l}", "more than a path and a label"),
    "tags": ("image_name,tags\n{s},haze road{l}", "several values"),
    "several numbers": ("Id,Target\n{s},16 {l}", "several values"),
    "a list of labels": ("path,label\n{p},\"['x', 'y{l}']\"", "several values"),
    "ids after the path": ("path,id\n{p},{n}", "row numbers"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_list_without_one_class_for_each_image_is_refused(name):
    template, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        read(rows(template))


@pytest.mark.parametrize("template", ["{p}\t{l}", "{s}\t{l}", "{l}\t{p}", "{p}; {l}", "file\tkind\n{p}\t{l}"])
def test_a_name_may_start_with_a_number_or_hold_commas(template):
    labels = ["2012 Tesla Model S", "maillot, tank suit", "maillot"]
    assert read(rows(template, labels)) == (FILES, labels)
    assert read(rows("{p},{l}", labels[:1] * 3)) == (FILES, labels[:1] * 3)
    with pytest.raises(ValueError, match="several values"):
        read(rows(template, ["cat", "dog", "cat, dog"]))


@pytest.mark.parametrize(
    "template",
    [
        "id,breed\ngone,dingo\n{s},pug",
        "id,label\ngone,dingo\n{s},pug",
        "label,id\ndingo,gone\npug,{s}",
        "photo,breed\ngone,pug\n{s},pug",
        "gone tabby cat\n{s} tabby cat",
        "gone 3\n{s} {l}",
    ],
)
def test_a_missing_first_image_is_no_header(template):
    with pytest.raises(ValueError, match=r"gone.* names no image"):
        read(rows(template))


@pytest.mark.parametrize(
    "template", ["Training set images\n{p} {l}", "Images of pets\n{p},{l}", "path,kind,\n{p},{l},"]
)
def test_names_of_two_words_are_not_two_columns(template):
    labels = ["tabby cat", "sea lion", "sea lion"]
    assert read(rows(template, labels)) == (FILES, labels)


def test_what_only_looks_wrong_can_be_confirmed():
    assert read(rows("label path\n{n} {p}")) == read(rows("{p} {n}")) == (FILES, [1, 2, 3])
    for labels in (["cat train", "cat test", "dog test"], ["x|y", "x", "y"]):
        content = rows('{p} "{l}"', labels)
        with pytest.raises(ValueError, match="pass them as `classes`"):
            read(content)
        assert read(content, classes=labels) == (FILES, labels)


def test_no_row_is_lost_in_silence(capsys):
    with pytest.raises(ValueError, match="line 2: 'p/gone,1' names no image"):
        read("id,label\np/gone,1\np/a,2")
    assert read(f"label,path\ntabby cat,gone.jpg\npug,{A}") == (["gone.jpg", A], ["tabby cat", "pug"])
    assert read(f"path,label,split\n{A},1,train\n{B},1,test")[0] == [A, B]
    assert "mixes the splits test, train" in capsys.readouterr().out


@settings(max_examples=100, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(
    columns=st.sampled_from([["path", "label"], ["path", "label", "note"]]).flatmap(st.permutations),
    labels=st.lists(st.sampled_from(["pug", "tabby cat", "ant, red", 'the "big" one', "a;b"]), min_size=3, max_size=3),
    note=st.text('ab ,;\t"\n', max_size=8),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_back(columns, labels, note, delimiter, quoting):
    writer = csv.DictWriter(file := io.StringIO(), columns, extrasaction="ignore", delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows({"path": path, "label": label, "note": note} for path, label in zip(FILES, labels, strict=True))
    assert read(file.getvalue()) == (FILES, labels)


@pytest.mark.parametrize(
    "content",
    [
        "a" * 2_000_000,
        "a" * 200_000,
        "a " * 50_000 + "\n" + "a" + " " * 100_000 + "b",
        f"{A} 1\n{'x' * 100_000}",
        f"path,label\n{A},1\n{B},{'x' * 100_000}",
        f"path,label\n{A},{'9' * 100_000}",
        f"path,label\n{'x' * 100_000}.jpg,",
        f"path,label\n{'x ' * 50_000}.jpg,1.5",
    ],
    ids=range(8),
)
def test_an_absurd_list_is_refused_briefly(content, capsys):
    with pytest.raises(ValueError, match=r"list\.txt") as refusal:
        read(content)
    assert len(str(refusal.value)) < 700 and len(capsys.readouterr().out) < 1500


@pytest.mark.parametrize(
    "content",
    [
        "sea lion\nabsent\ncafé",
        "id,class_name\n0,sea lion\n,\n1,absent\n2,café\n",
        'Classes:\n"sea lion"\n-----\n"absent"\n"cafe\u0301"',
        "Our animals\nno;animal\n0;sea lion\n1;absent\n2;café",
        "name,count\nsea lion,40\nabsent,0\ncafé,7",
        "1 sea lion\n2 absent\n3 café",
    ],
)
def test_only_a_class_takes_a_label_in_a_list_of_classes(content):
    assert read_classes(write("synsets.txt", content.encode()), {"café", "sea lion"})[::2] == ["sea lion", "café"]


def test_a_first_class_that_may_be_a_title_is_pointed_out(capsys):
    assert read_classes(write("synsets.txt", b"Animals\ncat"), {"cat"}) == ["Animals", "cat"]
    assert "'Animals', which has no folder but takes label 0" in capsys.readouterr().out


def test_classes_that_are_numbered_out_of_order_are_refused():
    with pytest.raises(ValueError, match="Sort the lines"):
        read_classes(write("synsets.txt", b"cat 1\ndog 0"), {"cat", "dog"})
