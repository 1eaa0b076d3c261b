"""The service: its routes in this process, and a real one on loopback that gets killed."""

import asyncio
import contextlib
import json
import logging
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import hypothesis
import jax
import psutil
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from dam_jax import kyc
from dam_jax.data import counting
from dam_jax.data.text import word_rules
from dam_jax.kyc import inference
from dam_jax.kyc.service import connections, limits, routes
from dam_jax.kyc.service.registry import Registry
from dam_jax.kyc.service.work import Job, Work
from tests.cli.helpers import dam
from tests.kyc.test_stored import EXPECTED, SKETCH, STORED, flat

TEXTS = EXPECTED["texts"]
FIRST, SECOND = counting.read(SKETCH), kyc.sketch(["woe kux lux lox"] * 90, min_count=1)


def bearer(client):
    return {"Authorization": f"Bearer {client['token']}"}


class Service:
    def __init__(self, path, task="lm", key=None):
        self.model, self.clients = kyc.load(STORED / f"{task}_2"), Registry(path, create=True)
        self.app = routes.application(self.model, self.clients, key)
        transport = httpx.ASGITransport(self.app)
        self.http = httpx.AsyncClient(transport=transport, base_url="http://service")

    def __call__(self, method, path, client=None, **options):
        return asyncio.run(self.http.request(method, path, headers=client and bearer(client), **options))

    def register(self, sketch=FIRST):
        response = self("POST", "/clients", content=sketch.to_json())
        assert response.status_code == 201
        return response.json()

    def fits(self, client, sketch):
        served = self("POST", "/predict", client, json={"texts": TEXTS}).json()["predictions"]
        return flat(served) == pytest.approx(flat(kyc.predict(self.model, TEXTS, sketch)), abs=1e-4)


@pytest.fixture
def service(tmp_path):
    return Service(tmp_path / "db")


def test_register_predict_replace_and_erase(service, tmp_path):
    first = service.register()
    before = service("POST", "/predict", first, json={"texts": TEXTS}).json()
    second = service.register(SECOND)
    assert service.fits(first, FIRST) and service.fits(second, SECOND) and not service.fits(first, SECOND)
    assert service("POST", "/predict", first, json={"texts": TEXTS}).json() == before
    assert service("POST", "/predict", first, json={"texts": []}).json() == {"predictions": []}

    def on_disk():
        return b"".join(path.read_bytes() for path in tmp_path.iterdir())

    packed = zlib.compress(FIRST.to_json().encode(), 1)[-20:]
    assert packed in on_disk() and first["token"].encode() not in on_disk()
    with service.clients.kept_open():
        assert service("PUT", f"/clients/{first['id']}", first, content=SECOND.to_json()).status_code == 200
        assert service.fits(first, SECOND) and packed not in on_disk()
        assert service("DELETE", f"/clients/{first['id']}", first).status_code == 204
        assert first["id"].encode() not in on_disk()
    assert service("POST", "/predict", first, json={"texts": TEXTS}).status_code == 401
    assert "warning" in service.register(kyc.sketch([])) and "warning" not in first
    assert set(service("GET", "/openapi.json").json()["paths"]) == {
        "/health",
        "/metrics",
        "/clients",
        "/clients/{id}",
        "/predict",
    }


def test_an_erasure_that_a_reader_holds_up_says_so_and_ends_after_it(service, tmp_path):
    with service.clients.kept_open():
        client = service.register()
        with contextlib.closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as reader:
            reader.execute("BEGIN")
            ((packed,),) = reader.execute("SELECT sketch FROM clients").fetchall()
            answer = service("DELETE", f"/clients/{client['id']}", client)
            assert answer.status_code == 202 and "still on the disk" in answer.json()["detail"]
            assert service("POST", "/predict", client, json={"texts": []}).status_code == 401
        for _ in range(600):
            if not (tmp_path / "db-wal").stat().st_size:
                break
            time.sleep(0.05)
        assert packed[-20:] not in b"".join(path.read_bytes() for path in tmp_path.iterdir())


def test_a_backup_serves_the_same_clients_and_overwrites_nothing(service, tmp_path):
    with service.clients.kept_open():
        client = service.register()
        assert dam(f"kyc clients backup {tmp_path}/copy --db {tmp_path}/db") == 0
    assert dam(f"kyc clients backup {tmp_path}/db --db {tmp_path}/copy") == 2
    assert Service(tmp_path / "copy").fits(client, FIRST) and (tmp_path / "copy").stat().st_mode & 0o777 == 0o600


def test_metrics_count_by_route_and_need_the_operators_key(service, tmp_path):
    client = service.register()
    service("POST", "/predict", client, json={"texts": ["a", "b"]})
    service("DELETE", f"/clients/{client['id']}")
    text = service("GET", "/metrics").text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    found = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert found["dam_kyc_requests_total", "predict", "200"] == found["dam_kyc_requests_total", "erase", "401"] == 1
    assert (found["dam_kyc_texts_total",], found["dam_kyc_clients",]) == (2, 1) and client["id"] not in text
    assert Service(tmp_path / "db", key="sesame")("GET", "/metrics", client).status_code == 401


@pytest.mark.parametrize("answered", [0, 1])
def test_headers_that_never_end_lose_their_connection(service, monkeypatch, answered):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 1)
    server = uvicorn.Server(
        uvicorn.Config(connections.PauseHeaderTimeout(service.app), http=connections.Connection, log_config=None)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        thread.submit(server.run, [listener])
        try:
            with socket.create_connection(listener.getsockname(), timeout=60) as link:
                link.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n" * answered)
                received = link.recv(4096) if answered else b""
                link.sendall(b"GET /health HTTP/1.1\r\nHo")
                assert (received + link.makefile("rb").read()).count(b"200 OK") == answered
        finally:
            server.should_exit = True


def test_a_request_may_take_longer_than_its_headers_may(monkeypatch):
    async def slow(scope, receive, send):
        await asyncio.sleep(0.6)
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.3)
    config = uvicorn.Config(
        connections.PauseHeaderTimeout(slow), http=connections.Connection, lifespan="off", log_config=None
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        try:
            with socket.create_connection(listener.getsockname(), timeout=60) as link:
                link.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n" * 2)
                thread.submit(server.run, [listener])
                assert link.makefile("rb").read().count(b" 204 ") == 2
        finally:
            server.should_exit = True


@pytest.mark.slow
def test_generated_requests_get_the_answers_that_the_openapi_page_states(service):
    import schemathesis
    from schemathesis.specs.openapi import checks

    wanted = [checks.status_code_conformance, checks.content_type_conformance, checks.response_schema_conformance]
    client, statuses = service.register(), set()
    for operation in schemathesis.openapi.from_asgi("/openapi.json", service.app).get_all_operations():

        @hypothesis.settings(max_examples=20, suppress_health_check=list(hypothesis.HealthCheck))
        @hypothesis.given(operation.ok().as_strategy())
        def check(case):
            if case.method == "PUT":
                case.path_parameters["id"] = client["id"]
            response = case.call(headers=bearer(client))
            statuses.add(response.status_code)
            if response.status_code != 404:  # an id with a slash in it is another path
                case.validate_response(response, checks=[schemathesis.checks.not_a_server_error, *wanted])

        check()
    assert {200, 201, 403, 422} <= statuses


def test_a_run_of_marks_is_normalised_in_parts_and_a_long_key_is_no_word():
    marks = "\u0301" * 100 + "\u0316" * 100
    found = word_rules.composed(f"e\u0301 a{marks}")
    assert found.startswith("é á" + "\u0301" * 63) and len(found) == 202
    sketch = counting.Sketch(texts=1, words=9, counts={"a" + marks: 2, "b c " * 30: 3, "b c": 1, "b": 1})
    assert counting.word_counts(sketch, 1) == {"b": 2, "c": 1}


def test_clients_survive_another_model_and_a_digest_is_computed_once(tmp_path, monkeypatch):
    path, client = shutil.copyfile(STORED / "clients_1.db", tmp_path / "db"), EXPECTED["client"]
    for task in ("lm", "ner", "classify"):
        service = Service(path, task)
        assert service.fits(client, FIRST)
    monkeypatch.delattr(inference, "embed_client")
    assert service("POST", "/predict", client, json={"texts": TEXTS}).status_code == 200


def test_who_may_do_what(service, tmp_path):
    own, other = service.register(), service.register()
    for method, path in (("POST", "/predict"), ("PUT", f"/clients/{own['id']}"), ("DELETE", f"/clients/{own['id']}")):
        assert service(method, path).status_code == service(method, path, {"token": "wrong"}).status_code == 401
        assert path == "/predict" or service(method, path, other).status_code == 403
    assert service.fits(own, FIRST)
    locked = Service(tmp_path / "db", key="sesame")
    codes = [
        locked("POST", "/clients", c, content=FIRST.to_json()).status_code for c in (None, own, {"token": "sesame"})
    ]
    assert codes == [401, 401, 201]


def test_a_bad_body_gets_422(service):
    counts = ['{"a": -1}', '{"a": NaN}', '{"a": "1"}', '{"a": 1.5}', '{"a": true}', '{"a": 10}', '{"a": 1e999}', "[]"]
    bodies = [f'{{"version": 1, "texts": 1, "words": 9, "counts": {each}}}'.encode() for each in counts]
    for body in (*bodies, b"", b"\xff", b"[" * 10**5, FIRST.to_json().replace('"version":1', '"version":3')):
        assert service("POST", "/clients", content=body).status_code == 422
    assert not service.clients.listing()
    client = service.register()
    for texts in ("a", [1], ["\ud800"], [""] * (limits.MAX_TEXTS + 1), ["a" * (limits.MAX_TEXT_LENGTH + 1)]):
        assert service("POST", "/predict", client, content=json.dumps({"texts": texts})).status_code == 422


def test_a_large_body_is_not_read_whole(service):
    sent = []

    async def chunks():
        for number in range(100):
            sent.append(number)
            yield b" " * 2**20

    assert service("POST", "/clients", content=chunks()).status_code == 413 and len(sent) == 17


def test_a_lost_database_gets_503(service, tmp_path):
    client = service.register()
    (tmp_path / "db").unlink()
    assert service("POST", "/predict", client, json={"texts": []}).status_code == 503


def test_clients_share_batches_in_turn_and_one_cannot_fill_the_queue(tmp_path, monkeypatch):
    go, batches = threading.Event(), []

    def held(work, jobs, tokens):
        go.wait(60)
        batches.append({job.text for job in jobs})
        return [{"text": job.text} for job in jobs]

    monkeypatch.setattr(Work, "advance", held)
    monkeypatch.setattr(limits, "MAX_REQUESTS", limits.MAX_REQUESTS_PER_CLIENT + 1)
    service = Service(tmp_path / "db")
    greedy, modest, late = (service.register() for _ in range(3))

    async def crowd():
        tasks = []
        for client, texts in [
            *[(greedy, ["g"] * 2)] * (limits.MAX_REQUESTS_PER_CLIENT + 1),
            (modest, ["m"]),
            (late, ["l"]),
        ]:
            tasks.append(
                asyncio.create_task(service.http.post("/predict", headers=bearer(client), json={"texts": texts}))
            )
            await asyncio.sleep(0.01)
        await tasks[-1]
        go.set()
        return await asyncio.gather(*tasks)

    responses = asyncio.run(crowd())
    assert [each.status_code for each in responses] == [200] * limits.MAX_REQUESTS_PER_CLIENT + [429, 200, 503]
    assert batches[1] == {"g", "m"} and responses[-2].json() == {"predictions": [{"text": "m"}]}


def test_a_small_request_does_not_wait_for_a_large_one(tmp_path):
    model, clients, go = kyc.load(STORED / "lm_2"), Registry(tmp_path / "db", create=True), asyncio.Event()

    async def slow_background(method, *arguments):
        await go.wait()
        return method(Work(model, clients), *arguments)

    transport = httpx.ASGITransport(routes.application(model, clients, background=slow_background))
    http, large, small = (
        httpx.AsyncClient(transport=transport, base_url="http://service"),
        *map(clients.add, [FIRST] * 2),
    )

    async def both():
        huge = kyc.sketch(map(str, range(10_000)), min_count=1).to_json()
        held = [
            asyncio.create_task(http.post("/predict", headers=bearer(large), json={"texts": ["bax"] * 99})),
            asyncio.create_task(http.post("/clients", content=huge)),
        ]
        answer = await http.post("/predict", headers=bearer(small), json={"texts": TEXTS})
        assert answer.status_code == 200 and not any(each.done() for each in held)
        go.set()
        return [each.status_code for each in await asyncio.gather(*held)]

    assert asyncio.run(both()) == [200, 201]


@pytest.mark.parametrize("task", ["lm", "ner"])
def test_a_long_text_is_read_a_quantum_at_a_time_to_the_same_answer(task):
    model, text = kyc.load(STORED / f"{task}_2"), "bax Oslo dex Bob Lee " * 30
    work, client = Work(model, None), kyc.register(model, FIRST)
    turns = (work.advance([Job(1, client, text)], model.backbone.window)[0] for _ in range(999))
    number, answer = next((number, answer) for number, answer in enumerate(turns) if answer)
    assert number > 3 and flat([answer]) == pytest.approx(flat(kyc.predict(model, [text], client)), abs=1e-3)


def test_a_client_can_ask_how_much_of_its_sketch_is_known(service):
    client, other = service.register(kyc.sketch(["bax bax", "bax zebra"])), service.register(kyc.sketch(["zebra"]))
    own, others = (service("GET", f"/clients/{each['id']}", each).json() for each in (client, other))
    assert (own["is_used"], own["known_share"], others["is_used"]) == (True, 0.75, False) and "no word" in others[
        "reason"
    ]
    assert service("GET", f"/clients/{other['id']}", client).status_code == 403


def test_nothing_compiles_after_the_warm_up(caplog):
    model = kyc.load(STORED / "ner_2")
    inference.warm_up(model)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for count in (1, 3, 90):
            list(kyc.predict(model, ["a", "Ann " * 40][:count] * count, FIRST))
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
        assert "Compiling" in caplog.text


@contextlib.contextmanager
def running(database):
    command = [sys.executable, "-m", "dam_jax.cli", "kyc", "serve", STORED / "lm_2", "--db", database, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                yield process, http
        finally:
            process.kill()


@pytest.mark.slow
def test_every_acknowledged_client_survives_a_kill_under_load(tmp_path):
    acknowledged = []

    def keep_registering(http):
        with contextlib.suppress(httpx.TransportError):
            while True:
                acknowledged.append(http.post("/clients", content=FIRST.to_json()).json())

    with running(tmp_path / "db") as (process, http), ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(keep_registering, http) for _ in range(4)]
        while len(acknowledged) < 40 and not any(each.done() for each in workers):
            time.sleep(0.01)
        process.kill()
    with running(tmp_path / "db") as (_, http):
        answers = [http.post("/predict", headers=bearer(each), json={"texts": TEXTS}).json() for each in acknowledged]
    assert len(answers) >= 40 and all(each == answers[0] for each in answers)
    assert flat(answers[0]["predictions"]) == pytest.approx(flat(EXPECTED["lm"]), abs=5e-3)


@pytest.mark.slow
def test_the_background_process_is_replaced_if_it_dies_and_ends_with_the_service(tmp_path):
    texts = ["bax dex " * 1000]
    with running(tmp_path / "db") as (process, http):
        client = http.post("/clients", content=FIRST.to_json()).json()

        def ask():
            return http.post("/predict", headers=bearer(client), json={"texts": texts})

        def background():
            (found,) = (each for each in psutil.Process(process.pid).children() if "spawn_main" in str(each.cmdline()))
            return found

        expected = kyc.predict(kyc.load(STORED / "lm_2"), texts, FIRST)
        assert flat(ask().json()["predictions"]) == pytest.approx(flat(expected), rel=1e-5)
        background().kill()
        assert [ask().status_code for _ in range(2)] == [503, 200]
        last = background()
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(600):
            if last.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.05)
        pytest.fail("the background process outlived the service")
