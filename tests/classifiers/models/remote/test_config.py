"""Validation of `Served` settings and their command-line options."""

import json

import pytest

import feint
from feint.cli.main import main
from feint.cli.options.served import ServedOptions

HOST = "http://127.0.0.1"


@pytest.mark.parametrize(
    ("path", "protocol"),
    [
        ("/v2/models/net", "open-inference"),
        ("/team/v2/models/net/versions/3/infer/", "open-inference"),
        ("/v1/models/net/labels/stable", "tensorflow"),
        ("/v1/models/net:predict?key=1", "tensorflow"),
        ("/invocations", "mlflow"),
    ],
)
def test_protocol_is_inferred_from_the_url(path, protocol):
    assert feint.Served(HOST + path).resolved_protocol == protocol


@pytest.mark.parametrize(
    ("url", "settings", "message"),
    [
        (f"{HOST}/predict?key=hidden", {}, "cannot infer the protocol.*--protocol"),
        ("grpc://me:hidden@127.0.0.1/invocations", {}, "URL is not valid"),
        (f"{HOST}:hidden/invocations", {}, "URL is not valid"),
        (f"{HOST}/invocations", {"token": "hidden\nline"}, "one line of ASCII"),
        (f"{HOST}/invocations", {"token": b"hidden"}, "one line of ASCII"),
        (f"{HOST}/invocations", {"headers": ["Key: hidden"]}, "must map names"),
        ("http://me:hidden@127.0.0.1/invocations", {"token": "hidden"}, "only one of"),
        (f"{HOST}/invocations", {"token_env": "HOME"}, "no setting 'token_env'"),
        (f"{HOST}/invocations", {"binary": True}, "binary does not apply to the mlflow format"),
        (f"{HOST}/invocations", {"concurrency": 0}, "concurrency is 0"),
        (HOST, {"encode": bytes}, "both encode and decode"),
    ],
)
def test_invalid_settings_are_rejected_without_leaking_secrets(url, settings, message):
    with pytest.raises(feint.FeintError, match=message) as raised:
        feint.Served(url, **settings)
    assert "hidden" not in str(raised.value)


def test_settings_without_secrets_or_functions_are_stored():
    served = feint.Served(f"{HOST}/net", protocol="mlflow", shape=(3, 8, 8), rate=None, retries=0)
    assert feint.Served(**json.loads(json.dumps(served.to_stored_settings()))) == served
    assert feint.Served(HOST, encode=bytes, decode=list).to_stored_settings() is None


def test_cli_options_are_converted_to_settings():
    options = ServedOptions(input_shape="2", header=["Host: net.example:80"], rate=0)
    expected = {"shape": (2,), "headers": {"Host": "net.example:80"}, "rate": None}
    assert options.resolve_source(f"{HOST}/invocations") == feint.Served(f"{HOST}/invocations", **expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["net.onnx", "--rate", "5"], "--rate is for a model behind a URL"),
        (["localhost:8080/invocations"], "put http:// or https:// before it"),
        ([f"{HOST}/invocations", "--token-env", "hidden"], "--token-env names is empty"),
        ([f"{HOST}/invocations", "--token-header", "Key"], "needs --token-env"),
        ([f"{HOST}/invocations", "--header", "hidden"], "'Name: value'"),
    ],
)
def test_invalid_cli_options_are_rejected(arguments, message, capsys):
    assert main(["classifier", *arguments, "data.npz"]) == 1
    assert message in (error := capsys.readouterr().err) and "hidden" not in error
