"""Writes records in each format that `spmd train` reads."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet

FORMATS = ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.parquet", "a.jsonl.gz", "a.json.zst", "a.csv.zst"]


def written(path, records):
    text = io.StringIO(newline="")
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        return path
    if {".csv", ".tsv"} & {*path.suffixes}:
        writer = csv.DictWriter(text, [*records[0]], delimiter="," if ".csv" in path.suffixes else "\t")
        writer.writeheader()
        writer.writerows({key: json.dumps(x) if isinstance(x, list) else x for key, x in r.items()} for r in records)
    elif ".json" in path.suffixes:
        text.write(json.dumps(records, indent=None if path.suffix == ".json" else 2))
    else:
        text.writelines(f"{json.dumps(x) if '.jsonl' in path.suffixes else x['text']}\n" for x in records)
    with pyarrow.output_stream(path) as file:
        file.write(text.getvalue().encode())
    return path
