"""Servers as they are deployed: unbatched models, cold starts, gateways, proxies and certificates."""

import json
import shutil
import ssl
import subprocess
import sys
import threading
from itertools import count

import pytest
from PIL import Image

import feint
from tests.classifiers.models.remote.mock_server import (
    CLASS_NAMES,
    INPUTS,
    LABELS,
    LOGITS,
    MODEL,
    MockServer,
    create_response,
    query_adapter,
    respond_as_mlflow,
    run_attack,
)
from tests.classifiers.models.remote.test_protocols import (
    JSON_LENGTH_HEADER,
    create_signature_response,
    decode_png,
    has_expected_logits,
    start_triton,
)
from tests.classifiers.models.remote.test_redaction import KEY


@pytest.mark.parametrize(
    ("declared_shape", "expected_shapes"),
    [([3, -1, -1], [[3, 8, 8]] * 4), ([-1, 3, -1, -1], [[4, 3, 8, 8]])],
)
def test_triton_model_without_batching_has_variable_dimensions(
    server_factory, declared_shape, expected_shapes
):
    server, served = start_triton(server_factory, declared_shape, max_batch_size=0)
    assert has_expected_logits(query_adapter(served)) and server.shapes == expected_shapes


def test_image_files_keep_their_channels_for_an_unbatched_model(server_factory, tmp_path):
    for index, image in enumerate(INPUTS):
        Image.fromarray(image.transpose(1, 2, 0)).save(tmp_path / f"{index}.png")
    _, served = start_triton(server_factory, [3, -1, -1], max_batch_size=0)
    run = run_attack(served, tmp_path, None, budget=1)
    assert [record.predicted for record in run.records] == LABELS.tolist()


def test_bfloat16_output_is_decoded(server_factory):
    output = {"name": "y", "datatype": "BF16", "shape": [1, 2], "parameters": {"binary_data_size": 4}}
    header = json.dumps({"outputs": [output]}).encode()
    server = server_factory(
        lambda _: create_response(header + b"\xc0\x3f\x20\xc1", headers={JSON_LENGTH_HEADER: len(header)})
    )
    served = feint.Served(f"{server.url}/v2/models/net", rate=None)
    assert query_adapter(served, batch_size=1)[0].tolist() == [1.5, -10.0]


@pytest.mark.parametrize("status", [401, 500, 503])
def test_failing_optional_metadata_does_not_stop_the_run(server_factory, status):
    server, served = start_triton(server_factory, [-1, 3, 8, 8])
    server.get_responses["/v2/models/net/config"] = create_response({"error": "no route"}, status)
    assert has_expected_logits(query_adapter(served))
    server.get_responses["/v2"] = create_response({"error": "no route"}, status)
    assert has_expected_logits(query_adapter(feint.Served(served.url, rate=None, binary=True)))


def test_failing_model_metadata_is_logged_and_skipped(server_factory, caplog):
    server = server_factory(
        lambda _: create_response({"predictions": LOGITS}),
        {"/v1/models/net/metadata": create_response({}, 500)},
    )
    assert has_expected_logits(query_adapter(feint.Served(f"{server.url}/v1/models/net", rate=None)))
    assert "Continuing without metadata" in caplog.text


def test_cold_start_extends_the_default_retry_limit(server_factory):
    request_numbers = count()
    server = server_factory(
        lambda request: create_response({}, 503) if next(request_numbers) < 30 else respond_as_mlflow(request)
    )
    assert has_expected_logits(query_adapter(feint.Served(f"{server.url}/invocations", rate=None)))
    assert len(server.queries) == 31


def test_half_precision_tensorflow_input_is_rejected_before_any_query(server_factory):
    server = server_factory(
        get_responses={"/v1/models/net/metadata": create_signature_response("DT_HALF", [-1, 3, 8, 8])}
    )
    with pytest.raises(feint.FeintError, match=r"DT_HALF.*takes float32"):
        query_adapter(feint.Served(f"{server.url}/v1/models/net", rate=None))
    assert server.queries == []


@pytest.mark.parametrize(("scheme", "message"), [("socks5", "pip install socksio"), ("socks4", "or socks5h")])
def test_unusable_proxy_is_explained(server_factory, monkeypatch, scheme, message):
    server = server_factory()
    monkeypatch.setattr("feint.classifiers.models.remote.connection.LOOPBACK_HOSTS", ())
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("all_proxy", server.url.replace("http", scheme))
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(feint.FeintError, match=message):
        query_adapter(feint.Served(f"{server.url}/invocations"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
def test_certificate_is_verified_against_ssl_cert_file(tmp_path, monkeypatch):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate.pem", tmp_path / "key.pem")
    with MockServer(respond_as_mlflow, {}) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        served = feint.Served(f"{server.url.replace('http', 'https')}/invocations", rate=None)
        try:
            with pytest.raises(feint.FeintError, match=r"certificate verify failed.*set SSL_CERT_FILE"):
                query_adapter(served)
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
            with pytest.raises(feint.FeintError, match="cannot load the trusted certificates"):
                query_adapter(served)
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate.pem"))
            assert has_expected_logits(query_adapter(served))
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "message", [f"no credit for {KEY}", [{"label": KEY, "score": 1.0}], "Quota exceeded"]
)
def test_error_in_a_successful_response_is_not_stored_and_the_run_resumes(server_factory, message, tmp_path):
    def classify_image(request):
        return create_response(CLASS_NAMES[MODEL.logits(decode_png(request.body)[None]).argmax()])

    server = server_factory(
        lambda request: classify_image(request) if len(server.queries) <= 10 else create_response(message)
    )
    served = feint.Served(f"{server.url}/classify_image", protocol="image", rate=None, token=KEY)
    data, threat = (
        feint.Data(INPUTS, LABELS, class_names=CLASS_NAMES),
        feint.Threat(access="label", eps=4 / 255),
    )
    settings = {"threat": threat, "budget": 8, "out": tmp_path}
    if KEY in str(message):
        with pytest.raises(feint.FeintError, match="credential") as raised:
            feint.evaluate(served, data, **settings)
        assert KEY not in str(raised.value)
    else:
        assert feint.evaluate(served, data, **settings).counts == {"error": len(INPUTS)}
    assert KEY.encode() not in (tmp_path / "run.sqlite").read_bytes()
    server.respond = classify_image
    run = feint.evaluate(served, data, **settings)
    assert run.complete and run.class_names == dict(enumerate(CLASS_NAMES))
