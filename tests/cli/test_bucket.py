"""A run in a bucket, against an emulator of Google Cloud Storage on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from http import HTTPStatus

import httpx
import pytest
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import create_server

from tests.style import toy

pytestmark = pytest.mark.slow

STEPS = 30


class Bucket:
    def __init__(self, address):
        self.address = address
        self._client = httpx.Client(base_url=f"{address}/storage/v1/b/runs", trust_env=False)

    def names(self, prefix):
        return [item["name"] for item in self._client.get("o", params={"prefix": prefix}).json().get("items", [])]

    def read(self, name):
        return self._client.get("o/" + name.replace("/", "%2F"), params={"alt": "media"}).raise_for_status().content

    def delete(self, name):
        self._client.delete("o/" + name.replace("/", "%2F")).raise_for_status()


@pytest.fixture
def bucket(monkeypatch):
    download = objects.download

    def with_its_generation(request, response, storage):
        """Google's servers send this header, and TensorStore needs it. The emulator leaves it out."""
        download(request, response, storage)
        if response.status != HTTPStatus.NOT_FOUND:
            stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = stored["generation"]

    monkeypatch.setattr(objects, "download", with_its_generation)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="runs")
    server.start()
    yield Bucket(f"http://127.0.0.1:{port}")
    server.stop()


@pytest.fixture
def start(bucket, tmp_path):
    """Starts `dam` on a new machine, whose three clients of the bucket look for no credentials and no other host."""
    (data := tmp_path / "data").mkdir()
    toy.write(data)
    (data / "config.toml").write_text(toy.CONFIG + "checkpoint_every = 10")
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "1",
        "no_proxy": "127.0.0.1",
        "STORAGE_EMULATOR_HOST": bucket.address,
        "FSSPEC_GCS": json.dumps({"token": "anon"}),
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "TENSORSTORE_GCS_HTTP_URL": bucket.address,
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "none.json"),
        "NO_GCE_CHECK": "true",
    }
    processes = []

    def started(arguments):
        (folder := tmp_path / f"machine_{len(processes)}").mkdir()
        command = [sys.executable, "-m", "dam_jax.cli", *arguments.format(data=data).split()]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes))
        return processes[-1]

    yield started
    for process in processes:
        process.kill()
        process.communicate()


def ended(process, given=""):
    printed, said = process.communicate(given, timeout=300)
    assert process.returncode == 0, said[-3000:]
    return printed + said


def test_a_killed_run_resumes_on_another_machine(bucket, start, tmp_path):
    train = "style train {data}/pets --model {data}/model --config {data}/config.toml" + f" --steps {STEPS} --out "
    ended(start(train + str(tmp_path / "local")))

    first = start(train + "gs://runs/toy")
    while not bucket.names("toy/checkpoints/plain/20/commit_success"):
        assert first.poll() is None, first.stderr.read()[-3000:]
        time.sleep(0.01)
    first.kill()
    first.wait()
    bucket.delete("toy/checkpoints/plain/20/commit_success.txt")  # as if the kill had come a moment sooner

    said = ended(start(train + "gs://runs/toy"))
    assert "resuming plain after step 10" in said and "cannot be read" not in said
    assert bucket.read("toy/model/model.safetensors") == (tmp_path / "local/model/model.safetensors").read_bytes()
    assert len(bucket.read("toy/metrics.jsonl").splitlines()) == 2 * STEPS
    assert {name.split("/")[3] for name in bucket.names("toy/checkpoints/plain/")} - {""} == {"20", "30"}
    assert "already trained" in ended(start(train + "gs://runs/toy"))
    assert ended(start("style transfer gs://runs/toy --to down"), "12\n").startswith("12\n")
    assert not list(tmp_path.glob("machine_*/*"))
