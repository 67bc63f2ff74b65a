"""Model folders as they are found in practice, and repositories on a mock hub."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from commands import facts, printed, refusal

# It reads the environment when first imported, which must be before a test points that at the mock.
from huggingface_hub import hf_hub_download
from tiny_models import QUICK, TEXT, snapshot, write_json, write_model

from support import run_cli

RUN = f"--data text.txt {QUICK} --steps 1"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 352824413\n"
OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)
    return write_model(tmp_path / "model")


@pytest.mark.parametrize("folder", ["links", "hub/models--a--b/snapshots/main"])
def test_a_folder_of_links_is_read_and_exported_as_files(model, folder):
    Path(folder).mkdir(parents=True)
    blobs = shutil.copytree(model, Path("hub/blobs").absolute())
    for file in blobs.iterdir():
        Path(folder, file.name).symlink_to(file)
    assert facts(f"train {folder} {RUN} --export out")["losses"] == facts(f"train model {RUN}")["losses"]
    assert not Path("out/tokenizer.json").is_symlink()
    assert Path("out/tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("secret", ["BEGIN KEY\nhunter2 abc\n", '{"auths": {"host": "hunter2"}}'], ids=["text", "json"])
def test_an_export_leaves_out_what_does_not_parse_as_its_name_says(model, secret):
    (private := Path("private").absolute()).write_text(secret)
    names = ["vocab.json", "merges.txt", "tokenizer.model", "generation_config.json", "chat_template.jinja"]
    names += ["tokenizer_config.json", "special_tokens_map.json"] * secret.startswith("{")
    for name in names:
        (model / name).symlink_to(private)
    output = printed(f"train model {RUN} --export out")
    assert all(f"leave out model/{name}" in output for name in names)
    assert b"hunter2" not in b"".join(snapshot(Path("out")).values())


def test_an_export_takes_along_what_does_parse(model):
    files = {
        "vocab.json": b'{"a": 3}',
        "merges.txt": b"#version: 0.2\n",
        # One piece with its score, and an empty trainer_spec.
        "tokenizer.model": b"\n\x08\n\x01a\x15\0\0\0\0\x12\0",
        "generation_config.json": b'{"eos_token_id": 2}',
        "tokenizer_config.json": b'{"model_max_length": 8}',
        "added_tokens.json": b'{"e": 7}',
        "chat_template.jinja": b"{% for message in messages %}{{ message.content }}{% endfor %}",
    }
    for name, content in files.items():
        (model / name).write_bytes(content)
    printed(f"train model {RUN} --export out")
    assert {name: Path("out", name).read_bytes() for name in files} == files


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json", "../text.txt"])
def test_a_git_lfs_pointer_is_named(model, name):
    (model / name).write_text(POINTER)
    assert "is a Git LFS pointer, not the file itself. Run `git lfs pull`" in refusal(f"train model {RUN}")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "pytorch_model.bin.index.json"])
def test_pickled_weights_are_named_with_the_way_to_convert_them(model, name):
    (model / "model.safetensors").rename(model / name)
    assert "only as pytorch_model.bin" in (message := refusal(f"train model {RUN}"))
    assert "save_pretrained" in message


def test_a_link_that_leads_nowhere_is_named(model):
    (model / "model.safetensors").unlink()
    (model / "model.safetensors").symlink_to("gone")
    assert "is a link to gone" in refusal(f"train model {RUN}")


class Hub(BaseHTTPRequestHandler):
    """Serves `server.revisions`, of which the last is main, with the headers of the real one."""

    def do_HEAD(self):
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        revision = [*self.server.revisions][-1] if revision == "main" else revision
        content = self.server.revisions.get(revision, {}).get(name)
        error = "GatedRepo" if name in self.server.gated else "EntryNotFound" if content is None else None
        self.send_response({"GatedRepo": 401, "EntryNotFound": 404, None: 200}[error])
        body = b"" if error else content
        headers = {"X-Repo-Commit": revision, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for key, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    write_json(model / "tokenizer_config.json", {"model_max_length": 8})
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.revisions, server.gated = {OLD: {path.name: data for path, data in snapshot(model).items()}}, ()
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        settings = {"HF_ENDPOINT": server.endpoint, "HF_HOME": tmp_path / "hf", "HF_HUB_CACHE": tmp_path / "cache"}
        for name, value in (settings | {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1}).items():
            monkeypatch.setenv(name, str(value))
        yield server
        server.shutdown()


def from_hub(*more):
    return run_cli("train", "org/tiny", *RUN.split(), *more, cwd=".")


def cache(hub, *names):
    return [hf_hub_download("org/tiny", x, endpoint=hub.endpoint, cache_dir="cache", token=False) for x in names]


def add_revision(hub):
    hub.revisions[NEW] = hub.revisions[OLD] | {"tokenizer_config.json": b'{"model_max_length": 16}'}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_gated_repository_is_named_with_the_way_in(hub, name):
    hub.gated = [name]
    assert "org/tiny is gated. Accept its terms" in from_hub().stderr


def test_a_repository_of_pickled_weights_is_named(hub):
    hub.revisions[OLD]["pytorch_model.bin"] = hub.revisions[OLD].pop("model.safetensors")
    assert "only as pytorch_model.bin" in from_hub().stderr


def test_an_export_has_every_file_of_one_revision(hub):
    cache(hub, "config.json", "model.safetensors", "tokenizer.json")
    add_revision(hub)
    assert from_hub("--export", "out").returncode == 0
    assert json.loads(Path("out/tokenizer_config.json").read_text()) == {"model_max_length": 8}


def test_without_the_hub_a_whole_revision_is_used_and_a_mix_is_refused(hub, monkeypatch):
    cache(hub, *hub.revisions[OLD])
    add_revision(hub)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert from_hub().returncode == 0
    cache(hub, "config.json", "model.safetensors", "tokenizer.json")
    assert "tokenizer_config.json of org/tiny only for another revision" in from_hub().stderr


def test_no_output_may_name_a_file_in_the_cache(hub):
    (config,) = map(Path, cache(hub, "config.json"))
    done = run_cli("plan", "org/tiny", "--mesh", "dp=2", "--html", config.resolve(), cwd=".")
    assert "--html would overwrite" in done.stderr
    assert config.read_bytes() == hub.revisions[OLD]["config.json"]
