"""Release 1's settings give its WordPiece vocabulary, its shard bytes and, without dropout, its loss curve."""

import csv
import gzip
import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.stored.calls import ANSWERS, assert_has_lines, assert_includes
from tests.stored.release_1 import cases
from tests.stored.release_1.cases import checksums, read_curve, read_rows, write_rows


@pytest.mark.parametrize("name", cases.VOCAB_SETTINGS)
def test_a_vocabulary_has_the_same_tokens(program, folder, name):
    result = program.call(f"vocab output=vocab {cases.VOCAB_SETTINGS[name]}")
    assert_has_lines(result, ANSWERS["vocab"][name]["text"])
    assert (folder / "vocab/vocab.txt").read_text(encoding="utf-8").split() == ANSWERS["vocab"][name]["tokens"].split()


@pytest.mark.parametrize("name", cases.SHARD_SETTINGS)
def test_shards_have_the_same_bytes(program, folder, name):
    cases.write_large_corpus(folder)
    program.call(f"{cases.SHARD} output=new {cases.SHARD_SETTINGS[name]}")
    assert checksums(folder / "new", "*.arrow") == ANSWERS["shards"][name]


def write_corpus(path, texts):
    rows = [{"body": text} for text in texts]
    match path.name:
        case "rows.jsonl":
            write_rows(path, rows)
        case "rows.json":
            path.write_text(json.dumps(rows))
        case "rows.csv":
            with path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("id", "body"), *enumerate(texts)])
        case "rows.tsv":
            lines = [f"{number}\t{text}\n" for number, text in enumerate(texts)]
            path.write_text("".join(["id\tbody\n", *lines]), encoding="utf-8")
        case "rows.parquet":
            pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
        case "rows.arrow":
            pyarrow.feather.write_feather(pa.Table.from_pylist(rows), path)
        case "lines.txt.gz":
            path.write_bytes(gzip.compress("\n".join(texts).encode()))
        case "cp1252.txt" | "utf-16.txt":
            path.write_text("\n".join(texts), encoding=path.stem)
        case "files":
            path.mkdir()
            for number, text in enumerate(texts):
                (path / f"{number}.txt").write_text(text, encoding="utf-8")


@pytest.mark.parametrize(
    "line",
    [
        *(f"rows.{name} format={name} text_field=body" for name in ("jsonl", "json", "csv", "tsv", "parquet", "arrow")),
        "lines.txt.gz format=text layout=lines",
        "cp1252.txt encoding=cp1252 layout=lines on_bad_record=skip",
        "utf-16.txt layout=lines max_record_mb=1",
        "files layout=file workers=1 scratch=elsewhere --runner=DirectRunner",
    ],
)
def test_every_form_of_the_corpus_gives_those_bytes(program, folder, line):
    write_corpus(folder / line.split()[0], [row["text"] for row in read_rows(folder / "corpus.jsonl")])
    program.call(f"shard tokenizer=tokenizer output=new max_length=24 dupe_factor=1 holdout=0.1 input={line}")
    assert checksums(folder / "new", "*.arrow") == checksums(folder / "shards", "*.arrow")


@pytest.mark.parametrize("name", [name for name, line in cases.CURVES.items() if "dropout=0.1" not in line])
def test_a_run_from_stored_weights_has_the_same_curve(program, folder, name):
    if "phases.long" in cases.CURVES[name]:
        program.call(cases.LONG_SHARDS)
    program.call(cases.CURVES[name])
    assert_includes(read_curve(folder / "run"), ANSWERS["curves"][name])


def test_a_run_from_random_weights_has_the_same_curve(ranks, program, folder):
    if ranks(1).each(cases.torch_draws)[0] != pytest.approx(ANSWERS["torch_draws"], abs=1e-5):
        pytest.skip("this version of torch draws other random weights than the one that release 1 ran on")
    program.call(cases.CURVES_FROM_RANDOM_WEIGHTS["fast"])
    assert_includes(read_curve(folder / "run"), ANSWERS["curves_from_random_weights"]["fast"])
