"""Credentials reach only the configured server: no log, message or store."""

import logging
import traceback
from base64 import b64encode

import numpy as np
import pytest

import feint
from feint.cli.main import main
from tests.classifiers.models.remote.mock_server import (
    INPUTS,
    LABELS,
    create_response,
    query_adapter,
    respond_as_mlflow,
    run_attack,
)

KEY = "k3y-0f-th3-0wn3r"
LOGIN = b64encode(f"me:{KEY}".encode()).decode()
SERVED_BY_AUTH_METHOD = {
    "token": lambda url: feint.Served(url, rate=None, token=f"{KEY}\n"),
    "header": lambda url: feint.Served(url, rate=None, headers={"X-Api-Key": KEY}),
    "query": lambda url: feint.Served(f"{url}?key={KEY}", rate=None),
    "login": lambda url: feint.Served(url.replace("://", f"://me:{KEY}@"), rate=None),
}


def echo_credentials(request):
    return f"{request.path} {request.headers['Authorization']} {request.headers['X-Api-Key']}"


def has_credential(text):
    return KEY in text or LOGIN in text


@pytest.mark.parametrize("auth_method", SERVED_BY_AUTH_METHOD)
def test_credentials_are_sent_but_not_logged_or_stored(server_factory, auth_method, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    server = server_factory(
        lambda request: respond_as_mlflow(request).replace(
            b"\r\n", f"\r\nEcho: {echo_credentials(request)}\r\n".encode(), 1
        )
    )
    np.savez(data := tmp_path / "data.npz", images=INPUTS, labels=LABELS)
    served = SERVED_BY_AUTH_METHOD[auth_method](f"{server.url}/invocations")
    run = run_attack(served, data, budget=3, out=tmp_path / "run")
    assert all(has_credential(echo_credentials(request)) for request in server.requests)
    assert all(request.headers["User-Agent"].startswith("feint/") for request in server.requests)
    files = [path.read_text("latin-1") for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert "HTTP Request" in caplog.text
    assert not has_credential(
        " ".join([*files, caplog.text, run.summary().to_json(), repr(feint.Model(served)), str(served)])
    )


@pytest.mark.parametrize("auth_method", SERVED_BY_AUTH_METHOD)
@pytest.mark.parametrize("status", [200, 401, 503])
def test_echoed_credential_is_redacted(server_factory, auth_method, status):
    server = server_factory(lambda request: create_response({"error": echo_credentials(request)}, status))
    with pytest.raises(feint.FeintError, match=r"\*\*\*") as raised:
        query_adapter(SERVED_BY_AUTH_METHOD[auth_method](f"{server.url}/invocations"))
    assert not has_credential("".join(traceback.format_exception(raised.value)))


def test_redirects_are_not_followed(server_factory):
    redirect_target = server_factory()
    server = server_factory(
        lambda _: create_response(b"", 307, {"Location": f"{redirect_target.url}/invocations?key={KEY}"})
    )
    with pytest.raises(
        feint.FeintError, match=f"307 Temporary Redirect to {redirect_target.url}/invocations; "
    ):
        query_adapter(SERVED_BY_AUTH_METHOD["token"](f"{server.url}/invocations"))
    assert redirect_target.requests == []


def test_loopback_server_bypasses_the_proxy(server_factory, monkeypatch):
    server, proxy = server_factory(), server_factory()
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    query_adapter(SERVED_BY_AUTH_METHOD["token"](f"{server.url}/invocations"))
    assert (len(server.requests), len(proxy.requests)) == (1, 0)


@pytest.mark.parametrize(
    ("options", "header", "value"),
    [([], "Authorization", f"Bearer {KEY}"), (["--token-header", "X-Api-Key"], "X-Api-Key", KEY)],
)
def test_resume_command_sends_no_token(server_factory, options, header, value, tmp_path, monkeypatch, capsys):
    server = server_factory()
    monkeypatch.setenv("MY_TOKEN", KEY)
    np.savez(data := tmp_path / "data.npz", images=INPUTS, labels=LABELS)
    settings = ["--budget", "2", "--rate", "0", "--out", str(tmp_path / "run"), "--token-env", "MY_TOKEN"]
    assert (
        main(["classifier", f"{server.url}/invocations", str(data), "--eps", "0.1", *settings, *options]) == 0
    )
    assert {request.headers[header] for request in server.requests} == {value}
    server.requests.clear()
    assert main(["resume", str(tmp_path / "run"), "--budget", "10"]) == 1
    assert server.requests == [] and not has_credential("".join(capsys.readouterr()))


@pytest.mark.parametrize("auth_method", SERVED_BY_AUTH_METHOD)
@pytest.mark.parametrize("prefix", ["revoked:\\n", "/login?next=%3Fkey%3D"])
def test_credential_after_a_letter_is_rejected_as_a_class_name(server_factory, auth_method, prefix):
    server = server_factory(lambda _: create_response({"predictions": [f"{prefix}{KEY}x"] * 4}))
    with pytest.raises(feint.FeintError, match="contains a credential") as raised:
        query_adapter(SERVED_BY_AUTH_METHOD[auth_method](f"{server.url}/invocations"))
    assert not has_credential(str(raised.value))


def test_plain_query_value_is_a_valid_class_name_unless_named_as_a_credential(server_factory):
    class_names = ["melanoma", "melanoma_in_situ", "nevus", "keratosis"]
    url = server_factory(lambda _: create_response({"predictions": class_names})).url + "/invocations"
    assert query_adapter(feint.Served(f"{url}?model=melanoma")) == class_names
    assert query_adapter(feint.Served(url, headers={"X-Model": "melanoma"})) == class_names
    with pytest.raises(feint.FeintError, match="contains a credential"):
        query_adapter(feint.Served(f"{url}?api_key=melanoma", retries=0))
