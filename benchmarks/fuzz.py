"""Fuzzes our parsers with atheris, under a memory cap. Only `spmd.Error` may come out, and quickly.

    pip install atheris
    python benchmarks/fuzz.py FOLDER --seconds 600 [--parser layouts]

FOLDER keeps each parser's corpus, finds and CPU seconds, so a later run goes on where this one ended.
"""

import argparse
import copy
import json
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import tomllib
import traceback
import zlib
from contextlib import suppress
from pathlib import Path

TESTS = Path(__file__).parent.parent / "tests"
CHECKPOINT = TESTS / "train" / "checkpoint_v1" / "step-00000007"
PLAN, CLUSTER = TESTS / "saved" / "plan-v1.json", TESTS / "search" / "data" / "cluster-v1.toml"
MEMORY_BYTES, SLOWEST_SECONDS = 3 << 30, 20
ODD_VALUES = [
    None, True, False, 0, 1, -1, 2, 3, 7, 1 << 20, 2**31, 2**63, -(2**63), 10**30, 10**400, 0.5, 1e308, float("inf"),
    float("nan"), "", "_", "...", "x", "../x", "\0", "\ud800", "object", "U9", "x+y", "/sum:x", [], [[]], [0], [-1],
    [2**40, 2**40], [1] * 70, {}, {"": {}},
]  # fmt: skip


def layouts(text, _):
    from spmd.mesh.notation import parse_layout, split_axes
    from spmd.mesh.process_mesh import ProcessMesh

    mesh, (sizes, _, spec) = ProcessMesh(x=2, y=3, z=1), text.partition(";")
    shape = tuple(int(size) for size in re.findall("[0-9]{1,12}", sizes))
    with suppress(ValueError, RecursionError):
        spec = json.loads(spec)
    layout = parse_layout(spec, mesh, shape)
    assert parse_layout(str(layout), mesh, shape) == layout
    for rank in mesh.ranks:
        assert len(layout.block(rank).shape) == len(shape)
    split_axes(spec, mesh, len(shape))


def meshes(text, _):
    from spmd.mesh.process_mesh import parse_mesh

    mesh = parse_mesh(text)
    assert parse_mesh(str(mesh)) == mesh
    assert mesh.rank_at(mesh.coords(mesh.size - 1)) == mesh.size - 1


def signatures(text, _):
    from spmd.rules.signature import Rule, bind

    signature, shapes, reduced, whole = (text.split(";") + [""] * 3)[:4]
    shapes = [tuple(int(size) for size in re.findall("[0-9]{1,12}", part)) for part in shapes.split(",")]
    bound = bind(Rule(signature, reduced=reduced, whole=whole), shapes)
    for dims, shape in zip(bound.inputs, shapes):
        assert bound.shape(dims) == shape
    for dims in bound.outputs:
        bound.shape(dims)


def clusters(text, folder):
    from spmd.mesh.profiles import as_profile, find_cluster

    (path := folder / "cluster.toml").write_text(text, "utf-8", "surrogateescape")
    json.dumps(as_profile(find_cluster(path)), allow_nan=False)


def checkpoints(text, folder):
    import spmd
    from spmd.train.checkpoints.index import _crc, read_index

    if not (folder / "index.json").exists():
        for file in CHECKPOINT.glob("*.safetensors"):
            (folder / file.name).write_bytes(file.read_bytes())
    (folder / "index.json").write_text(resealed(text, "index_crc32", _crc), "utf-8", "surrogateescape")
    tensors = read_index(folder).tensors
    spmd.load(folder, {name: spmd.ArraySpec(x.shape, dtype) for name, (dtype, x) in tensors.items()}, mesh="x=2")


def plans(text, folder):
    from spmd.api.planning import load_plan
    from spmd.planner.saved.schema import digest_of

    (path := folder / "plan.json").write_text(resealed(text, "digest", digest_of), "utf-8", "surrogateescape")
    str(load_plan(path))


def resealed(text, key, checksum):
    """With a checksum that holds, or few inputs would get past it."""
    with suppress(Exception):
        content = {name: x for name, x in json.loads(text).items() if name != key}
        return json.dumps(content | {key: checksum(content)})
    return text


PARSERS = {
    layouts: ["6 24;x,(2)(6:y)(2)", "4 4 4;x+y,.../max:z", "8;(8:x@0-5|3-8)", "4 6;[0,[1,2]]", ";/sum:x+y", "0 5;y,x"],
    meshes: ["dp=2,tp=4", " a = 1024 , b_1=1024"],
    signatures: ["... m k, k n -> ... m n;2 3 4,4 5;k", "(a 2 b) 1, b -> a, ();12 1,3;;b", "... -> ;3 0;..."],
    clusters: [CLUSTER.read_text(), json.dumps(tomllib.loads(CLUSTER.read_text()))],
    checkpoints: [(CHECKPOINT / "index.json").read_text()],
    plans: [PLAN.read_text()],
}


def mutated(content, rng, mutate_bytes):
    """Changes one place of a JSON document. Changes to its bytes would seldom leave it valid."""

    def places(x):
        for key in list(x) if isinstance(x, dict) else range(len(x)) if isinstance(x, list) else ():
            yield x, key
            yield from places(x[key])

    everywhere = list(places(content))
    (parent, key), choice = rng.choice(everywhere), rng.random()
    if choice < 0.1:
        del parent[key]
    elif choice < 0.15 and isinstance(parent, list):
        parent.insert(rng.randrange(len(parent)), copy.deepcopy(parent[key]))
    elif choice < 0.45:
        parent[key] = copy.deepcopy(rng.choice([x[other] for x, other in everywhere if other == key]))
    elif choice < 0.7 and isinstance(parent[key], str):
        parent[key] = mutate_bytes(parent[key].encode(errors="replace"), 200).decode(errors="replace")
    elif choice < 0.7 and type(parent[key]) is int:
        parent[key] += rng.choice([-2, -1, 1, 2, parent[key]])
    else:
        parent[key] = rng.choice(ODD_VALUES)
    return json.dumps(content).encode()


def fuzz(parser, home, seconds):
    import atheris

    # Instrumenting a module takes time, so each parser gets only those that it runs.
    rooms = [
        "spmd.mesh",
        "spmd.files",
        "spmd.rules.signature",
        "spmd.train.checkpoints.state",
        "spmd.train.checkpoints.index",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        with atheris.instrument_imports(include=[*rooms, "spmd.planner.saved"], exclude=["spmd"]):
            from spmd.errors import Error

            parser(PARSERS[parser][0], Path(scratch))

        def attempt(data):
            try:
                parser(data.decode(errors="surrogateescape"), Path(scratch))
            except Error:
                pass
            except Exception as error:
                # One find for each place, and the search goes on.
                frames = [(Path(x.filename).name, x.name, x.line) for x in traceback.extract_tb(error.__traceback__)]
                find = home / "finds" / f"{type(error).__name__}-{zlib.crc32(repr(frames[-3:]).encode()):x}"
                if not find.exists():
                    find.write_bytes(data)
                    (home / f"{find.name}.txt").write_text(traceback.format_exc(), errors="backslashreplace")

        def mutate(data, limit, seed):
            with suppress(ValueError, IndexError, RecursionError):
                if (rng := random.Random(seed)).random() < 0.9:
                    return mutated(json.loads(data), rng, atheris.Mutate)[:limit]
            return atheris.Mutate(data, limit)

        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
        flags = f"-max_total_time={seconds}", f"-timeout={SLOWEST_SECONDS}", f"-artifact_prefix={home}/finds/"
        atheris.Setup([sys.argv[0], str(home / "corpus"), "-max_len=30000", *flags], attempt, custom_mutator=mutate)
        atheris.Fuzz()


def run(parser, folder, seconds):
    """libFuzzer ends its process, so each parser gets one of its own."""
    home = folder / parser.__name__
    for name in ("corpus", "finds"):
        (home / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(PARSERS[parser]):
        (home / "corpus" / f"seed-{number}").write_text(seed)
    line = [sys.executable, __file__, folder, "--parser", parser.__name__, "--seconds", str(seconds), "--inner"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "TMPDIR": scratch}
        log = subprocess.run(line, stderr=subprocess.PIPE, text=True, errors="replace", env=environment).stderr
    if not (counts := re.findall(r"^#([0-9]+)\s.* cov: ([0-9]+)", log, re.MULTILINE)):
        sys.exit(log)
    totals = json.loads(path.read_text()) if (path := home / "totals.json").exists() else {"cpu_s": 0, "inputs": 0}
    totals = {
        "cpu_s": round(totals["cpu_s"] + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, 1),
        "inputs": totals["inputs"] + int(counts[-1][0]),
        "edges": int(counts[-1][1]),
        "finds": sorted(find.name for find in (home / "finds").iterdir()),
    }
    path.write_text(json.dumps(totals))
    return totals


if __name__ == "__main__":
    by_name = {parser.__name__: parser for parser in PARSERS}
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("folder", type=Path)
    options.add_argument("--parser", choices=by_name, action="append")
    options.add_argument("--seconds", type=int, default=600, help="for each parser")
    options.add_argument("--inner", action="store_true", help=argparse.SUPPRESS)
    args = options.parse_args()
    if args.inner:
        fuzz(by_name[args.parser[0]], args.folder / args.parser[0], args.seconds)
    report = {name: run(by_name[name], args.folder, args.seconds) for name in args.parser or by_name}
    print(json.dumps(report))
    sys.exit(any(totals["finds"] for totals in report.values()))
