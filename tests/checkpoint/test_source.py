import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from huggingface_hub import close_session, constants

import tensorlift
from tensorlift.checkpoint.source import content_hashes, locate
from tensorlift.errors import TensorliftError

REPO = "someone/model"
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
NEEDED = {
    "config.json": "{}",
    "tokenizer.json": "tokens",
    "chat_template.jinja": "template",
    "additional_chat_templates/tools.jinja": "tools",
    INDEX: json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}),
    SHARDS[0]: "first",
    SHARDS[1]: "second",
}
UNNEEDED = dict.fromkeys(
    ["README.md", "modeling.py", "tokenizer.py", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"],
    "unneeded",
)
WITHOUT_WEIGHTS = dict.fromkeys([INDEX, *SHARDS])


def write(folder, files):
    for name, text in files.items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return folder


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        hub.answering.wait()
        named = unquote((path.split("/")[4:] or [""])[0] if "/resolve/" in path else path.rpartition("/")[2])
        files = next((x for tag, x in hub.tags.items() if named in (tag, commit_of(x))), hub.files)
        sha = commit_of(files)
        name = path.split("/", 5)[-1]
        if hub.status != 200:
            self.reply(hub.status)
        elif REPO not in path or (hub.private and self.headers["Authorization"] != "Bearer made-up"):
            self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif "/revision/" in path and unquote(path.rpartition("/")[2]) not in ("main", sha, *hub.tags):
            self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api/"):
            self.reply(200, json.dumps({"id": REPO, "sha": sha, "siblings": [{"rfilename": n} for n in files]}))
        elif name in hub.gated:
            self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        else:
            etag = hashlib.sha1(files[name].encode()).hexdigest()
            commit = hub.later_main if hub.later_main and "/resolve/main/" in path else sha
            self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": etag})

    do_HEAD = do_GET

    def reply(self, status, body="", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


def resolve_only_loopback(host, *args, resolve=socket.getaddrinfo, **kwargs):
    if host != "127.0.0.1":
        pytest.fail(f"a request for {host} escaped the mock")
    return resolve(host, *args, **kwargs)


@pytest.fixture(autouse=True)
def hub(tmp_path_factory, monkeypatch):
    """A hub on loopback. Every test uses it, so none can reach the real one."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.files, server.requests, server.gated, server.status, server.private = NEEDED | UNNEEDED, [], [], 200, False
    server.answering, server.later_main, server.tags = threading.Event(), None, {}
    server.answering.set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    download_url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", download_url)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(socket, "getaddrinfo", resolve_only_loopback)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setenv("no_proxy", "*")
    close_session()  # The client is shared, and reads its proxy settings once.
    yield server
    close_session()
    server.answering.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def closed_endpoint():
    with socket.socket() as bound_but_not_listening:
        bound_but_not_listening.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_but_not_listening.getsockname()[1]}"


def test_folder_has_one_name_however_it_is_spelled(tmp_path, monkeypatch, hub):
    folder = write(tmp_path / REPO, NEEDED)
    monkeypatch.chdir(tmp_path)
    assert locate(REPO) == locate(folder) == locate(f"./{REPO}/")
    assert (locate(REPO).name, locate(REPO).folder) == (str(folder), folder)
    assert not hub.requests


@pytest.mark.parametrize("name", NEEDED)
def test_rewrite_with_the_same_size_and_mtime_is_noticed(tmp_path, name):
    before, stat = locate(write(tmp_path, NEEDED)), (tmp_path / name).stat()
    while (tmp_path / name).stat().st_ctime_ns == stat.st_ctime_ns:  # File clocks tick coarsely.
        time.sleep(0.002)
        write(tmp_path, {name: NEEDED[name]})
        os.utime(tmp_path / name, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert locate(tmp_path).fingerprint != before.fingerprint


def test_only_relevant_files_count(tmp_path):
    before = locate(write(tmp_path, NEEDED))
    assert locate(write(tmp_path, UNNEEDED)) == before
    assert locate(write(tmp_path, {"generation_config.json": "{}"})) != before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config.json": None}, "has no config.json"),
        (WITHOUT_WEIGHTS | {"training_args.bin": ""}, "has no weights"),
        (WITHOUT_WEIGHTS | {"pytorch_model.bin": ""}, r"only pickled weights \(pytorch_model.bin\)"),
        ({SHARDS[1]: None}, f"{SHARDS[1]} is missing"),
        ({INDEX: None}, f"{INDEX} is missing"),
        ({INDEX: NEEDED[INDEX][:-5]}, f"{INDEX} is truncated"),
        ({INDEX: '{"weight_map": {"a": "weights.bin"}}'}, "not a safetensors file in its folder"),
        ({INDEX: '{"weight_map": {"a": "../a.safetensors"}}'}, "not a safetensors file in its folder"),
    ],
)
def test_incomplete_folder(tmp_path, changes, message):
    with pytest.raises(TensorliftError, match=message):
        locate(write(tmp_path, NEEDED | changes))


def test_path_that_is_no_folder(tmp_path, hub):
    with pytest.raises(TensorliftError, match="is a file"):
        locate(write(tmp_path, NEEDED) / "config.json")
    for absent in (str(tmp_path / "absent"), "./absent", "a/b/c", "", Path(REPO)):
        with pytest.raises(TensorliftError, match="does not exist"):
            locate(absent)
    assert not hub.requests


def test_downloads_only_what_is_needed_and_only_once(hub, capfd):
    first = locate(REPO)
    assert first.name == REPO
    assert {path.relative_to(first.folder).as_posix() for path in first.folder.rglob("*.*")} == set(NEEDED)
    out, err = capfd.readouterr()
    assert not out
    assert "Downloading" in err

    hub.requests.clear()
    assert locate(REPO) == first
    assert len(hub.requests) == 1
    assert capfd.readouterr() == ("", "")


def test_a_blob_that_is_edited_in_place_is_not_taken_for_what_its_name_says():
    before = content_hashes(locate(REPO).fingerprint)
    (locate(REPO).folder / SHARDS[0]).resolve().write_text("frost")
    after = content_hashes(locate(REPO).fingerprint)
    assert [name for name in NEEDED if after[name] != before[name]] == [SHARDS[0]]


@pytest.mark.parametrize("private", [False, True])
def test_new_revision_is_fetched_and_then_used_offline(hub, monkeypatch, private):
    hub.private = private
    old = locate(REPO)
    hub.files[SHARDS[0]] = "other"
    new = locate(REPO)
    assert new.fingerprint != old.fingerprint
    assert (new.folder / SHARDS[0]).read_text() == "other"

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert locate(REPO) == new
    assert not hub.requests


def test_a_push_during_the_download_leaves_a_whole_snapshot_for_offline_use(hub, monkeypatch):
    hub.later_main = "0" * 40
    downloaded = locate(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(REPO) == downloaded


def test_failed_update_is_an_error_and_keeps_the_old_snapshot_for_offline_use(hub, monkeypatch):
    old = locate(REPO)
    hub.files[SHARDS[1]], hub.gated = "other", [SHARDS[1]]
    with pytest.raises(TensorliftError, match="is gated"):
        locate(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(REPO) == old


@pytest.mark.parametrize("name", ["tokenizer.json", SHARDS[1]])
def test_partial_snapshot_is_completed(name):
    (locate(REPO).folder / name).unlink()
    assert (locate(REPO).folder / name).read_text() == NEEDED[name]


def test_snapshot_is_used_when_the_hub_fails_hangs_or_is_unreachable(hub, monkeypatch, closed_endpoint):
    downloaded = locate(REPO)
    for hub.status in (503, 429, 404):
        assert locate(REPO) == downloaded
    monkeypatch.setattr("tensorlift.checkpoint.hub._CHECK_SECONDS", 0.05)
    hub.answering.clear()
    assert locate(REPO) == downloaded
    monkeypatch.setattr(constants, "ENDPOINT", closed_endpoint)
    assert locate(REPO) == downloaded


def test_model_that_cannot_be_had(monkeypatch, closed_endpoint):
    with pytest.raises(TensorliftError, match="Unknown model nobody/nothing"):
        locate("nobody/nothing")
    monkeypatch.setattr(constants, "ENDPOINT", closed_endpoint)
    with pytest.raises(TensorliftError, match="asking the hub for it failed"):
        locate(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(TensorliftError, match="HF_HUB_OFFLINE is set"):
        locate(REPO)


def test_pickle_only_model_is_refused_before_any_download(hub):
    hub.files = {"config.json": "{}", "pytorch_model.bin": "pickle"}
    with pytest.raises(TensorliftError, match="only pickled weights"):
        locate(REPO)
    assert not any("/resolve/" in path for path in hub.requests)


def test_warm_start_imports_nothing_heavy(tmp_path):
    locate(REPO)
    script = f"""
import sys
from tensorlift.checkpoint import source
from tests.compiler.entries import entry
entry(source.locate({REPO!r}), {{}}, lambda directory: None)
assert not {{"torch", "transformers", "huggingface_hub.hf_api"}} & set(sys.modules)
"""
    paths = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "TENSORLIFT_CACHE": tmp_path}
    subprocess.run([sys.executable, "-c", script], env=os.environ | paths, check=True)


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3", commit_of(NEEDED | {"tokenizer.json": "old"})])
def test_a_revision_is_pinned_online_and_offline(hub, monkeypatch, revision):
    hub.tags = dict.fromkeys(["v1.0", "refs/pr/3"], NEEDED | {"tokenizer.json": "old"})
    main, pinned = locate(REPO), locate(REPO, revision=revision)
    assert [(x.folder / "tokenizer.json").read_text() for x in (main, pinned)] == ["tokens", "old"]
    hub.requests.clear()
    assert locate(REPO, revision=revision) == pinned and len(hub.requests) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (locate(REPO), locate(REPO, revision=revision)) == (main, pinned)
    with pytest.raises(TensorliftError, match="at the revision v2"):
        locate(REPO, revision="v2")


def test_a_wrong_revision_never_gives_another(hub, tmp_path):
    locate(REPO)
    for model, revision, message in [
        (REPO, "v9", "no branch, tag or commit named v9"),
        (REPO, "../main", "must be a branch"),
        (REPO, 3, "must be a branch"),
        (write(tmp_path, NEEDED), "main", "is a folder"),
    ]:
        with pytest.raises(TensorliftError, match=message):
            tensorlift.load(model, revision=revision)


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "unheard_of"}, "does not know"),
        ({"model_type": "bert"}, "not a causal language model"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        (
            {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 99_000} | DYNAMIC_ROPE,
            "modeling_rope_utils.py",
        ),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_download(hub, config, message):
    hub.files = NEEDED | {"config.json": json.dumps(config)}
    with pytest.raises(TensorliftError, match=message):
        tensorlift.load(REPO)
    assert not any(path.endswith(".safetensors") for path in hub.requests)


def test_a_supported_model_passes_the_check_of_its_config(hub):
    config = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 128_000, "max_position_embeddings": 64}
    hub.files = NEEDED | {"config.json": json.dumps(config)}
    with pytest.raises(TensorliftError, match=f"{SHARDS[0]} is truncated"):
        tensorlift.load(REPO)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_folder_whose_name_is_not_utf8(tmp_path):
    with pytest.raises(TensorliftError, match=r"caf\\xe9 is not UTF-8"):
        locate(write(tmp_path / os.fsdecode(b"caf\xe9"), NEEDED))


@pytest.mark.filterwarnings("error")
def test_an_adapter_of_another_revision_is_reported(hub, tmp_path):
    hub.tags = {"v1.0": NEEDED | {"tokenizer.json": "old"}}

    def adapter(revision, model=REPO):
        config = json.dumps({"base_model_name_or_path": model, "revision": revision})
        return write(tmp_path, {"adapter_config.json": config, "adapter_model.safetensors": ""})

    with pytest.warns(UserWarning, match=f"trained on revision v1.0 of {REPO}, and this is main"):
        locate(REPO, adapter("v1.0"))
    locate(REPO, adapter("v1.0"), "v1.0")
    locate(REPO, adapter("v1.0", "someone/else"))
    locate(REPO, adapter(None))
    locate(REPO, adapter(commit_of(hub.files)))


def test_code_is_downloaded_only_when_trusted_and_an_unpinned_hub_id_gets_a_warning(hub, recwarn):
    assert not (locate(REPO).folder / "modeling.py").exists()
    pinned = locate(REPO, revision=commit_of(hub.files), trusts_code=True)
    assert {"modeling.py", "tokenizer.py"} == pinned.fingerprint.keys() - locate(REPO).fingerprint.keys()
    locate(pinned.folder, trusts_code=True)
    assert not [x for x in recwarn if "revision" in str(x.message)]
    with pytest.warns(UserWarning, match="Pin the commit"):
        locate(REPO, trusts_code=True)


GGUF_PARTS = ["Q8/big-00001-of-00002.gguf", "Q8/big-00002-of-00002.gguf"]
GGUFS = dict.fromkeys(["small.gguf", *GGUF_PARTS, "README.md"], "GGUF")


def test_only_the_named_gguf_is_downloaded(hub, monkeypatch):
    hub.files = GGUFS
    source = locate(f"{REPO}:small.gguf")
    assert (source.name, os.listdir(source.folder)) == (f"{REPO}:small.gguf", ["small.gguf"])
    hub.requests.clear()
    assert locate(f"{REPO}:small.gguf") == source and len(hub.requests) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(f"{REPO}:small.gguf") == source
    with pytest.raises(TensorliftError, match="HF_HUB_OFFLINE"):
        locate(f"{REPO}:{GGUF_PARTS[0]}")


def test_any_part_names_a_split_gguf_at_a_revision(hub):
    hub.tags = {"v1": GGUFS}
    source = locate(f"{REPO}:{GGUF_PARTS[1]}", revision="v1")
    assert (source.gguf, source.folder.name, len(source.fingerprint)) == (GGUF_PARTS[0], commit_of(GGUFS), 2)
    assert locate(source.folder / GGUF_PARTS[1]).fingerprint == source.fingerprint
    (source.folder / GGUF_PARTS[1]).unlink()
    with pytest.raises(TensorliftError, match=r"00002\.gguf is missing"):
        locate(source.path)


@pytest.mark.parametrize("name", [REPO, f"{REPO}:other.gguf", f"{REPO}:Q4_K_M", "."])
def test_ggufs_are_listed_unless_one_is_named(hub, tmp_path, monkeypatch, name):
    hub.files = GGUFS | {"config.json": "{}"}
    monkeypatch.chdir(write(tmp_path, GGUFS))
    with pytest.raises(TensorliftError, match=r"It has (Q8/big-00001-of-00002\.gguf, )?small\.gguf\.$"):
        locate(name)


def test_gguf_takes_no_adapter_and_no_path_out_of_its_snapshot(tmp_path, hub):
    write(tmp_path, {"blob": "GGUF", "adapter_config.json": "{}", "adapter_model.safetensors": ""})
    assert locate(tmp_path / "blob").gguf == "blob"
    with pytest.raises(TensorliftError, match="cannot be merged into the GGUF"):
        locate(tmp_path / "blob", adapter=tmp_path)
    with pytest.raises(TensorliftError, match="does not exist"):
        locate(f"{REPO}:../small.gguf")
    assert not hub.requests
