"""Parquet, JSON lines, tar shards and token files, as other programs write them."""

import bz2
import collections
import datetime
import decimal
import gc
import gzip
import io
import json
import lzma
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import fsspec
import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import towerflow as tf
from tests.dataflow.test_properties import examples
from tests.support.counted_files import bytes_read
from tests.support.kit import assert_same_bits, line_data, train
from tests.support.pictures import distance, encode, picture
from towerflow.dataflow import imgaug
from towerflow.dataflow.dataset import JsonLines, Parquet, TarShards, Tokens, block_order, file_source
from towerflow.dataflow.lifecycle import fresh_pass
from towerflow.dataflow.stage import is_indexed
from towerflow.utils import notices

ROWS = [{"id": row, "text": f"naïve \u2028 {row}", "ids": list(range(row % 4))} for row in range(20)]
COMPRESSORS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def tar_of(members, **options):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w", **options) as archive:
        for name, data in members:
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def samples(count=6):
    return [(f"{row}.{suffix}", f"{suffix} {row}".encode() * 100) for row in range(count) for suffix in ("a", "b")]


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)
    return name


def in_order(kind, *arguments, **keywords):
    return list(kind(*arguments, shuffle=False, **keywords))


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_parquet_of_every_common_type(compression):
    kinds = {
        "big": [2**63 - 1, None, -5],
        "halves": pa.array([[0.5, 1], None, [None, 2]], pa.list_(pa.float32())),
        "fixed": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.uint8(), 2)),
        "chat": [[{"role": "user", "content": "é"}], [], None],
        "label": pa.array(["a", "b", None]).dictionary_encode(),
        "tags": pa.array([["x"], ["y", "x"], []], pa.list_(pa.dictionary(pa.int32(), pa.string()))),
        "when": [datetime.datetime(2024, 1, 2, tzinfo=datetime.timezone.utc)] * 3,
        "price": [decimal.Decimal("1.10"), None, decimal.Decimal("2.25")],
        "pairs": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
        "raw.bytes": [b"\0", b"", None],
    }
    pq.write_table(pa.table(kinds), "a.parquet", row_group_size=2, compression=compression)
    assert in_order(Parquet, "a.parquet") == pq.read_table("a.parquet").to_pylist()
    assert [list(row) for row in in_order(Parquet, "a.parquet", ["label", "big"])] == [["label", "big"]] * 3


def test_a_partitioned_folder_keeps_the_columns_in_its_names():
    table = pa.table({"year": [2023, 2024, 2024], "city": ["São Paulo", "a/b", "x"], "value": [1, 2, 3]})
    pq.write_to_dataset(table, "data", partition_cols=["year", "city"])
    put("data/_SUCCESS", b""), put("data/_temporary/0/part.parquet", b""), put("data/README.md", b"")
    for paths in ("data", "data/*/*/*.parquet", "data/**/*.parquet", "data/year=*", Path().glob("data/y*/*/*")):
        assert in_order(Parquet, paths) == table.to_pylist()
    assert in_order(Parquet, "data", "year") == table.select(["year"]).to_pylist()


def test_what_the_datasets_library_writes_and_holds():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_list(ROWS)
    data.to_parquet("a.parquet", batch_size=7), data.to_json("a.jsonl"), data.to_json("b.json.gz", compression="gzip")
    assert in_order(Parquet, "a.parquet") == in_order(JsonLines, "a.jsonl") == in_order(JsonLines, "b.json.gz") == ROWS
    assert is_indexed(flow := tf.DataFromDataset(data, shuffle=False)) and list(flow) == ROWS
    features = datasets.Features({"image": datasets.Image()})
    pictures = [{"image": {"bytes": encode(picture(seed=1), kind), "path": None}} for kind in ("JPEG", "PNG")]
    (data := datasets.Dataset.from_list(pictures, features)).to_parquet("images.parquet")
    decoded = tf.AugmentImageComponent(Parquet("images.parquet", shuffle=False), [], index="image")
    assert all(
        distance(ours["image"], np.asarray(theirs["image"])) < 1 for ours, theirs in zip(decoded, data, strict=True)
    )


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_what_webdataset_writes(suffix):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.ShardWriter(f"shard-%03d.{suffix}", maxcount=4, verbose=0) as writer:
        for row in range(10):
            key = f"é/v1.0/{'long' * 40}{row}"
            writer.write({"__key__": key, "cls": row, "seg.png": bytes(row * 300), "JSON": b"{}", "txt": "naïve"})
    theirs = webdataset.WebDataset(pattern := f"shard-{{000..002}}.{suffix}", shardshuffle=False)
    expected = [{key: row[key] for key in row if key not in ("__url__", "__local_path__")} for row in theirs]
    assert len(expected) == 10 and in_order(TarShards, pattern) == in_order(TarShards, ".") == expected


def test_what_tar_writes_of_a_folder():
    for name in ("d/1.jpg", "d/1.cls", "d/._1.jpg", "d/README", "d/e/2.jpg"):
        put(name, name.encode())
    subprocess.run(["tar", "--sort=name", "-cf", "a.tar", "./d"], check=True)
    first, second = in_order(TarShards, "a.tar")
    assert first == {"__key__": "./d/1", "cls": b"d/1.cls", "jpg": b"d/1.jpg"} and second["jpg"] == b"d/e/2.jpg"


@pytest.mark.parametrize("compress", [bytes, *COMPRESSORS.values()], ids=["plain", *COMPRESSORS])
def test_json_lines_however_they_are_saved(compress):
    text = lines().decode()
    for number, content in enumerate(
        [
            text.encode("utf-8-sig"),
            text.replace("\n", "\r\n").rstrip().encode(),
            text.replace("\n", "\r").encode(),
            ("\n \n" + text.replace("\n", " \n\n\t")).encode(),
            text.replace("\n", "\r\n").encode("utf-16"),
            text.encode("utf-16-be"),
        ]
    ):
        assert in_order(JsonLines, put(f"{number}.data", compress(content))) == ROWS
    assert in_order(JsonLines, put("joined", compress(text.encode("utf-8-sig")) * 2)) == ROWS * 2
    assert in_order(JsonLines, [put("empty", compress(b"")), "0.data"]) == ROWS


def test_json_values_are_pythons_own():
    rows = [{"big": 2**80 + 1, "inf": float("inf"), "half": "\ud83d"}]
    assert in_order(JsonLines, put("a.jsonl", json.dumps(rows[0]).encode())) == rows


@pytest.mark.parametrize("dtype", ["uint16", ">u4", "int64"])
def test_token_files(dtype):
    tokens = (np.arange(1_300_001) * 7 % 60_000).astype(dtype)
    tokens.tofile("a.bin"), np.save("a.npy", tokens)
    for source in (Tokens("a.bin", 1000, dtype, False), Tokens("a.npy", 1000, shuffle=False)):
        inputs, targets = np.stack(list(source), 1)
        assert inputs.dtype == np.int64 and inputs.shape == (1300, 1000)
        assert (inputs.ravel() == tokens[:-1]).all() and (targets.ravel() == tokens[1:]).all()
    remote = Tokens(f"counted://{Path('a.bin').absolute()}", 1000, dtype, False)
    assert (np.stack(list(remote), 1) == [inputs, targets]).all()


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, "<u2"), (20240801, "<u4")])
def test_token_files_with_the_header_of_llm_c(magic, dtype):
    put("a.bin", np.array([magic, 1, 9, *[0] * 253], "<i4").tobytes() + np.arange(9, dtype=dtype).tobytes())
    assert [inputs.tolist() for inputs, _ in Tokens("a.bin", 4, shuffle=False)] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_bad_token_files():
    np.save("objects.npy", np.array([{}], object)), np.save("rows.npy", np.zeros((9, 9), int)), np.savez("z", [1])
    np.save("a.npy", np.arange(99)), np.savetxt("text.bin", np.arange(1000, 1100), "%d")
    for name, dtype, message in [
        ("objects.npy", "uint16", "holds object"),
        ("rows.npy", "uint16", r"shape \(9, 9\)"),
        ("z.npz", "uint16", "packed with zip"),
        ("a.npy", "uint32", "holds int64, not uint32"),
        (put("cut.npy", Path("a.npy").read_bytes()[:-8]), "uint16", "its header makes it"),
        *((put(f"a.bin.{end}", pack(bytes(range(200)))), "uint8", "packed with") for end, pack in COMPRESSORS.items()),
        (put("int64.bin", np.arange(99).tobytes()), "uint16", "wider numbers"),
        ("int64.bin", "uint32", "wider numbers"),
        (put("uint32.bin", np.arange(0, 128_000, 500, "uint32").tobytes()), "uint16", "wider numbers"),
        ("text.bin", "uint16", "holds text"),
        (put("odd.bin", bytes(99)), "uint16", "no whole number of uint16"),
        (put("short.bin", bytes(8)), "uint16", "too few tokens"),
    ]:
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            Tokens(name, 4, dtype)


@examples(60)
@given(records=st.lists(st.integers(1, 3000), min_size=1, max_size=40), size=st.sampled_from([10, 10**7, 10**9]))
def test_a_pass_has_each_record_once(records, size):
    order, found, index = block_order.BlockOrder(np.array(records), np.full(len(records), size), 3), [], 0
    while index < sum(records):
        window, first, blocks, places = order.locate(index)
        assert first == index and {*blocks} <= {*order.blocks_in(window)}
        found, index = found + list(zip(blocks, places, strict=True)), index + len(blocks)
    assert sorted(found) == [(block, place) for block, count in enumerate(records) for place in range(count)]


def test_a_large_permutation_is_whole_and_well_mixed_and_the_order_never_changes():
    values = block_order.permuted(np.arange(count := 300_001), count, seed=1 << 40)
    assert (np.sort(values) == np.arange(count)).all()
    assert abs(np.corrcoef(values[:-1], values[1:])[0, 1]) < 0.01 > abs(np.corrcoef(values, np.arange(count))[0, 1])
    _, _, blocks, places = block_order.BlockOrder(np.full(300, 5000), np.full(300, 1 << 20), 7 << 40).locate(10**6)
    assert (blocks[:3], places[:3]) == ([86, 296, 86], [215, 2716, 1691])  # resumed runs rely on it


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Each kind has 12 files of 3 blocks, and each row knows its file."""
    folder, rng = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    for file in range(12):
        rows = [{"id": f"{file} {row}", "pad": rng.bytes(10_000).hex()} for row in range(150)]
        put(folder / f"lines/{file}.jsonl", lines(rows))
        put(folder / f"zstd/{file}.jsonl.zst", zstandard.compress(lines(rows), 1))
        put(folder / f"tar/{file}.tar", tar_of((f"{n}.{k}", r[k].encode()) for n, r in enumerate(rows) for k in r))
        put(folder / f"parquet/{file}.parquet", b"")
        pq.write_table(pa.Table.from_pylist(rows), folder / f"parquet/{file}.parquet", row_group_size=55)
    return folder


@pytest.mark.parametrize("processes", [0, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["lines", "zstd", "tar", "parquet"])
def test_a_pass_is_mixed_across_files_and_reads_each_byte_about_once(large, kind, processes):
    make = {"tar": TarShards, "parquet": Parquet}.get(kind, JsonLines)
    size = sum(path.stat().st_size for path in (large / kind).iterdir())
    make(url := f"counted://{large / kind}")
    bytes_read()
    source = make(url)
    assert bytes_read() == 0  # the index was kept
    (flow := tf.MultiProcessRunner(tf.BatchData(tf.SelectComponent(source, ["id"]), 60), 4, processes)).seed(1)
    with fresh_pass(flow):
        batches = [batch for (batch,) in flow]
    assert 0.95 * size < bytes_read() < 1.1 * size
    assert len({row for batch in batches for row in batch}) == 1800
    assert min(len({row.split()[0] for row in batch}) for batch in batches) >= 9
    (local := tf.BatchData(tf.SelectComponent(make(large / kind), ["id"]), 60)).seed(1)
    assert batches == [batch for (batch,) in local]


@pytest.mark.parametrize("kind", ["lines", "tar", "parquet"])
def test_in_many_windows_seeking_reads_few_and_the_cache_stays_small(large, kind, monkeypatch, tmp_path):
    for name, value in {"_WINDOW_BYTES": 3 << 20, "_FOR_LARGE_RECORDS": (1, 1), "_FOR_LARGE_BLOCKS": (1, 1)}.items():
        monkeypatch.setattr(block_order, name, value)
    monkeypatch.setattr(file_source, "_KEPT_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    size = sum(path.stat().st_size for path in (large / kind).iterdir())
    (source := {"tar": TarShards, "parquet": Parquet}.get(kind, JsonLines)(f"counted://{large / kind}")).seed(1)
    bytes_read()
    late = source.read_at(0, 1500)
    source.seed(1)
    assert bytes_read() < size / 4
    assert list(source)[1500] == late and bytes_read() < 1.3 * size
    assert 0 < len(list(tmp_path.glob("towerflow-blocks-*/*.arrow"))) < 22
    del source
    gc.collect()
    assert not list(tmp_path.glob("towerflow-blocks-*"))


def test_on_several_machines_a_device_fetches_only_its_own_large_samples(large):
    (flow := tf.BatchData(TarShards(f"counted://{large / 'tar'}"), 10)).seed(1)
    flow.announces_rows = True
    bytes_read()
    parts = flow.read_parts_at(0, 7, range(1, 2), 2)
    assert 5 * 20_000 < bytes_read() < 5 * 23_000
    assert parts[0]["id"] == [flow.ds.read_at(0, row)["id"] for row in range(75, 80)]


def test_the_index_is_built_again_when_a_file_changes(monkeypatch):
    source = JsonLines(put("a.jsonl", b'{"a": 1}\n{"a": 2}\n'), shuffle=False, index_dir="memory://indexes")
    status = os.stat("a.jsonl")
    put("a.jsonl", b'{"a": 1234567890}\n')
    with pytest.raises(RuntimeError, match=r"a\.jsonl has changed since"):
        list(source)
    os.utime("a.jsonl", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert in_order(JsonLines, "a.jsonl", index_dir="memory://indexes") == [{"a": 1234567890}]
    monkeypatch.delattr(JsonLines, "_scan")
    assert len(JsonLines("a.jsonl", index_dir="memory://indexes")) == 1


def test_an_index_that_is_damaged_or_cannot_be_kept(capsys):
    JsonLines(put("a.jsonl", lines()), index_dir="kept")
    next(Path("kept").iterdir()).write_bytes(b'{"file"')
    assert in_order(JsonLines, "a.jsonl", index_dir="kept") == in_order(JsonLines, "a.jsonl", index_dir="a.jsonl/x")
    assert "Indexes cannot be kept" in capsys.readouterr().out


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"id": 1, "te', "is not valid JSON"),
        (b'{"a": 1}{"a": 2}', "goes on after column 8"),
        (b"[1, 2]", "holds a list"),
        (b'{"a": "caf\xe9"}', "not valid UTF-8"),
        (b"[" * 2900, "too deep"),
        (b'{"a": "' + b"x" * 9000 + b'"}', "over 3,000 bytes"),
        (b'{"a": "' + "é".encode() * 1600 + b'"}', "over 3,000 bytes"),
    ],
    ids=range(7),
)
def test_a_bad_line(line, message, compress, capsys):
    path = put("a.jsonl", compress(lines(ROWS[:5]) + b"\n" + line + b"\r\n" + lines(ROWS[5:]) + line))
    for _ in range(2):  # the second time, from the index
        with pytest.raises(ValueError, match=f'a.jsonl, line 7, .*{message}.*on_error="skip"'):
            JsonLines(path, max_record_bytes=3000)
        source = JsonLines(path, False, on_error="skip", max_record_bytes=3000)
    assert list(source) == ROWS and is_indexed(source)
    assert [place.rpartition("/")[2] for place in source.skipped] == ["a.jsonl, line 7", "a.jsonl, line 23"]
    assert "skips 2 bad record(s)" in capsys.readouterr().out


def test_an_endless_line_is_refused_after_reading_little_of_it():
    with open("a.jsonl", "wb") as file:
        file.truncate(50 << 30)
        file.write(b'{"a": "xxxx')
    with pytest.raises(ValueError, match="line 1, has over 1,000 bytes"):
        JsonLines(f"counted://{Path('a.jsonl').absolute()}", max_record_bytes=1000)
    assert bytes_read() <= 16 << 20


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_that_is_cut(suffix):
    for kind, content in ((JsonLines, lines()), (TarShards, tar_of(samples()))):
        whole = put("whole", packed := COMPRESSORS[suffix](content))
        for size in (len(packed) // 2, len(packed) - 2):
            with pytest.raises(ValueError, match="cut is cut short"):
                kind(put("cut", packed[:size]))
            assert in_order(kind, ["cut", whole], on_error="skip") == in_order(kind, put("plain", content))


def test_a_tar_that_is_cut_anywhere_never_gives_part_of_a_sample():
    expected = in_order(TarShards, put("whole.tar", content := tar_of(samples(3), format=tarfile.GNU_FORMAT)))
    for size in (*range(0, 6 * 1024 + 1, 512), 700, 3000):
        with pytest.raises(ValueError, match=r"cut\.tar.*(byte \d|at its start)"):
            TarShards(put("cut.tar", content[:size]))
        source = TarShards("cut.tar", False, on_error="skip")
        assert list(source) == expected[: max(size - 512, 0) // 2048] and len(source.skipped) == 1
    assert sorted(os.listdir()) == ["cut.tar", "whole.tar"]


def test_other_bad_tars():
    content = tar_of(samples())
    for bad, message in [
        (content[:4096] + b"x" * 100 + content[4196:], "a header is bad"),
        (content * 2, "more follows"),
        (tar_of(sorted(samples(), key=lambda member: member[0][-1])), "--sort=name"),
        (tar_of([("0.a", b""), ("0.A", b"")]), "two members"),
        (tar_of([("0.a", bytes(5000))]), "over 4,000 bytes"),
        (b"<html>" * 200, "not a tar file"),
    ]:
        with pytest.raises(ValueError, match=message):
            TarShards(put("bad.tar", bad), max_record_bytes=4000)
    put("d/0.a", b"0"), put("d/2.a", b"2"), os.symlink("0.a", "d/1.a")
    subprocess.run(["tar", "--sort=name", "-cf", "links.tar", "d"], check=True)
    assert [row["a"] for row in in_order(TarShards, "links.tar", on_error="skip")] == [b"0", b"2"]


def test_nothing_is_unpickled():
    content = pickle.dumps(collections.Counter())
    assert in_order(TarShards, put("a.tar", tar_of([("../0.pyd", content)]))) == [{"__key__": "../0", "pyd": content}]


def test_bad_parquet_files():
    table = pa.Table.from_pylist(ROWS)
    pq.write_table(table, "a.parquet", row_group_size=5, write_page_checksum=True, use_dictionary=False)
    pq.write_table(table.drop_columns("text"), "b.parquet")
    content = bytearray(Path("a.parquet").read_bytes())
    put("cut.parquet", content[:-20])
    chunk = pq.read_metadata("a.parquet").row_group(1).column(1)
    content[chunk.data_page_offset + chunk.total_compressed_size - 3] ^= 1
    put("flipped.parquet", content)
    for name, message, rows in [
        ("b.parquet", "b.parquet has no column 'text'", []),
        ("cut.parquet", "cut.parquet is cut short", []),
        ("flipped.parquet", r"flipped.parquet, from row \d+ on, is damaged", ROWS[:5] + ROWS[10:]),
    ]:
        with pytest.raises(ValueError, match=message):
            list(Parquet(["a.parquet", name]))
        source = Parquet(["a.parquet", name], shuffle=False, on_error="skip")
        assert list(source) == ROWS + rows and len(source.skipped) == 1 and is_indexed(source)
    with pytest.raises(ValueError, match=r"no column 'txet'.*Did you mean 'text'"):
        Parquet("a.parquet", ["txet"], on_error="skip")


def test_a_parquet_row_that_is_too_large():
    texts = ["a", "b" * 5000, *"cdefghij"]
    pq.write_table(pa.table({"text": texts}), "a.parquet")
    with pytest.raises(ValueError, match="row 1, has over 2,000 bytes"):
        list(Parquet("a.parquet", max_record_bytes=2000))
    with pytest.raises(ValueError, match=r"row group 0 \(rows 0 to 9\), has rows of over 100 bytes"):
        Parquet("a.parquet", max_record_bytes=100)
    source = Parquet("a.parquet", shuffle=False, on_error="skip", max_record_bytes=2000)
    assert [row["text"] for row in source] == ["a", *"cdefghij"] and source.name_at(0, 1).endswith("row 2")


@pytest.mark.parametrize("kind", [JsonLines, TarShards, Parquet])
def test_a_failing_store_is_never_taken_for_bad_data(large, kind, monkeypatch):
    def fail(*arguments, **keywords):
        raise ConnectionResetError("at https://user:hunter2@host/x?signature=hunter2")

    monkeypatch.setenv("TOWERFLOW_STORE_TIMEOUT", "0")
    monkeypatch.setattr(type(fsspec.filesystem("counted")), "cat_file", fail)
    with pytest.raises(OSError, match="ConnectionResetError") as caught:
        kind(f"counted://{large / {JsonLines: 'lines', TarShards: 'tar', Parquet: 'parquet'}[kind]}", on_error="skip")
    assert "hunter2" not in str(caught.value) and caught.value.__suppress_context__


def test_paths_that_name_nothing():
    put("folder/a.csv", b"")
    for paths, message in [("absent", "No file"), ("*.jsonl", "No file"), ("folder", r"ends in \.jsonl"), ([], "Give")]:
        with pytest.raises((FileNotFoundError, ValueError), match=message):
            JsonLines(paths)
    put("c4/a [1].json.gz", gzip.compress(lines())), put("c4/dataset_info.json", b"{\n}")
    assert in_order(JsonLines, "c4") == in_order(JsonLines, Path("c4/a [1].json.gz")) == ROWS


@pytest.mark.parametrize("one_to_one", [True, False])
def test_images_take_the_path_of_an_image_folder_and_a_bad_one_is_named(one_to_one):
    jpegs = [encode(picture(120, 160, seed)) for seed in range(4)]
    for number, content in enumerate(jpegs):
        put(f"images/class/{number}.jpg", content)
    put("a.tar", tar_of((f"{n}.jpg", content) for n, content in enumerate([*jpegs[:2], jpegs[0][:900], *jpegs[2:]])))
    steps = [imgaug.ResizeShortestEdge(28), imgaug.CenterCrop(24)]

    def flow(**keywords):
        source = TarShards("a.tar", shuffle=False, **keywords)
        return source, tf.AugmentImageComponent(tf.MapData(source, lambda row: [row["jpg"]], one_to_one), steps)

    with pytest.raises(ValueError, match=r"a\.tar, sample '2', has an image that is empty, cut short"):
        list(flow()[1])
    source, images = flow(on_error="skip")
    expected = tf.AugmentImageComponent(tf.dataset.ImageFolder("images", shuffle=False), steps)
    np.testing.assert_equal([image for (image,) in images], [image for image, _ in expected])
    assert [place.rpartition("/")[2] for place in source.skipped] == ["a.tar, sample '2'"]


def test_in_a_mixture_each_source_lists_its_own_missing_images():
    jpeg = encode(picture())
    paths = [put(f"{name}.tar", tar_of([("0.jpg", jpeg), (f"{name}.cls", b"1")])) for name in "ab"]
    with pytest.raises(ValueError, match=r"a\.tar, sample 'a', has no 'jpg'"):
        list(tf.AugmentImageComponent(TarShards(paths[0]), [], index="jpg"))
    sources = [TarShards(path, on_error="skip") for path in paths]
    assert len(list(tf.AugmentImageComponent(tf.RandomMixData(sources, [1, 1]), [], index="jpg"))) == 2
    assert [[place[-3:] for place in source.skipped] for source in sources] == [["'a'"], ["'b'"]]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exceptions have no notes")
def test_an_error_in_a_map_names_the_row_and_a_rare_column_is_left_out(capsys):
    for name, columns in {"a": {"x": [1, 2]}, "b": {"x": [3, 0]}, "c": {"x": [4], "rare": [1]}}.items():
        pq.write_table(pa.table(columns), f"{name}.parquet")
    assert in_order(Parquet, ".")[-1] == {"x": 4} and "c.parquet, are left out: rare" in capsys.readouterr().out
    with pytest.raises(ZeroDivisionError, match=r"from .*b\.parquet, row 1"):
        list(tf.MapData(Parquet("."), lambda row: [1 / row["x"]]))


def test_what_pandas_writes(capsys):
    frame = pandas.DataFrame({"id": range(10, 30, 2), "x": range(10)})
    Path("parts").mkdir()
    frame.to_parquet("parts/a.parquet"), frame.iloc[[0, 3, 4]].to_parquet("parts/b.parquet")
    pandas.DataFrame([]).to_parquet("parts/c.parquet"), pandas.DataFrame([]).to_parquet("parts/d.parquet")
    assert in_order(Parquet, "parts") == pandas.read_parquet("parts").to_dict("records")
    assert "left out" not in capsys.readouterr().out
    frame.set_index(pandas.RangeIndex(5, 35, 3, name="key")).to_parquet("keyed.parquet", row_group_size=4)
    assert in_order(Parquet, "keyed.parquet") == pandas.read_parquet("keyed.parquet").reset_index().to_dict("records")
    frame.to_parquet("by", partition_cols=["x"])
    assert in_order(Parquet, "by/x=1/*.parquet", ["id", "x"]) == [{"id": 12, "x": 1}]
    frame.to_json("whole.json"), frame.to_json("a.jsonl.zip", orient="records", lines=True)
    for name, fix in {"whole.json": "orient='records'", "a.jsonl.zip": "is a zip archive"}.items():
        with pytest.raises(ValueError, match=f"{name}.*{fix}"):
            JsonLines(name)


def test_files_without_a_column_in_common():
    for name in "abc":
        pq.write_table(pa.table({name: [1]}), f"{name}.parquet")
    with pytest.raises(ValueError, match="No column is in most"):
        Parquet(".", on_error="skip")


def test_padded_gzip_and_a_long_zstd_window():
    assert in_order(JsonLines, put("a.jsonl.gz", gzip.compress(lines()) + bytes(999))) == ROWS
    assert len(in_order(TarShards, put("a.tgz", gzip.compress(tar_of(samples())) + bytes(999)))) == 6
    settings = zstandard.ZstdCompressionParameters(window_log=31)
    writer = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    with pytest.raises(ValueError, match="zstd --long"):
        JsonLines(put("a.jsonl.zst", writer.compress(lines()) + writer.flush()))


def test_what_a_glob_finds(monkeypatch):
    for name in ("a.jsonl", "_b.jsonl", "_SUCCESS", "_temporary/c.jsonl", "._a.jsonl"):
        put(f"data [v2]/{name}", lines([{"name": name}]))
    monkeypatch.chdir("data [v2]")
    for pattern, found in {"*": 2, "*.jsonl": 2, "**/*.jsonl": 2, "_b*": 1, "_t*/*": 1, "./*.jsonl": 2}.items():
        assert len(JsonLines(pattern)) == found
    put("a.jsonl.gz", gzip.compress(lines()))
    for paths, message in {".": "twice", "a.*": "twice", "{2..1}.jsonl": "smaller number first"}.items():
        with pytest.raises(ValueError, match=message):
            JsonLines(paths)


@pytest.mark.parametrize("shuffle", [True, False])
def test_resuming_with_the_files_in_another_order(shuffle, logdir):
    def launch(names, epochs, **fields):
        rows = tf.MapData(JsonLines(names, shuffle), lambda row: list(map(np.float32, row.values())), one_to_one=True)
        return train(tf.ModelSaver(), dataflow=tf.BatchData(rows, 4), steps_per_epoch=2, max_epoch=epochs, **fields)

    rows = [{"x": x.tolist(), "y": y.tolist()} for x, y in zip(*line_data(32), strict=True)]
    names = [put("a.jsonl", lines(rows[:16])), put("b.jsonl", lines(rows[16:]))]
    expected, _ = launch(names, 2), launch(names, 1)
    if shuffle:
        assert_same_bits(launch(names[::-1], 2, kind=tf.AutoResumeTrainConfig), expected)
    else:
        with pytest.raises(tf.CheckpointError, match="order of the files was by name"):
            launch(names[::-1], 2, kind=tf.AutoResumeTrainConfig)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exceptions have no notes")
@pytest.mark.parametrize("odd", [{"other": [1, 2]}, {"input_ids": [[1], 2]}, {"input_ids": None}])
def test_a_record_that_cannot_be_batched_or_packed_is_named(odd):
    source = JsonLines(put("a.jsonl", lines([{"input_ids": [1, 2]}] * 5 + [odd] + [{"input_ids": [1, 2]}] * 2)), False)
    for flow in (tf.BatchData(source, 4), tf.PackedData(source, 4)):
        with pytest.raises((ValueError, LookupError, TypeError), match=r"is from .*a\.jsonl, record 5"):
            list(flow)


@pytest.mark.parametrize("column", [[1.5, None], [None, 1.5], [1, "n/a"]])
def test_a_gap_in_a_column_of_numbers_is_told(column, capsys):
    with notices.for_one_run():
        list(tf.BatchData(JsonLines(put("a.jsonl", lines([{"y": y} for y in column])), False), 2))
    assert "Component y has None or text among its numbers" in capsys.readouterr().out
