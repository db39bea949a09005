"""The request and response formats of each protocol."""

import json
import struct
from base64 import b64decode
from email import message_from_bytes
from io import BytesIO
from itertools import count

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import feint
from feint.classifiers.input_space import InputSpace
from tests.classifiers.models.remote.mock_server import (
    CLASS_NAMES,
    INPUTS,
    LABELS,
    LOGITS,
    MODEL,
    UNIT_INPUTS,
    create_response,
    get_statuses,
    query_adapter,
    respond_as_mlflow,
    run_attack,
)

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"


def has_expected_logits(scores):
    return np.shape(scores) == LOGITS.shape and np.allclose(scores, LOGITS, atol=1e-5)


def start_triton(server_factory, shape, max_batch_size=0, versions=None):
    """Start a mock Triton server with binary tensors, which records the shapes that it receives."""

    def run_inference(request):
        length = int(request.headers[JSON_LENGTH_HEADER])
        header, data = json.loads(request.body[:length]), request.body[length:]
        (tensor,) = header["inputs"]
        assert (tensor["name"], tensor["parameters"]) == ("x", {"binary_data_size": len(data)})
        assert header["parameters"] == {"binary_data_output": True}
        server.shapes.append(tensor["shape"])
        logits = MODEL.logits(np.frombuffer(data, "<f4").reshape(-1, *MODEL.shape))
        names = b"".join(
            struct.pack("<I3s", 3, CLASS_NAMES[index].encode()) for index in logits.argmax(axis=1)
        )
        scores, rows = logits.astype("<f4").tobytes(), tensor["shape"][:-3]
        outputs = [
            {
                "name": name,
                "datatype": datatype,
                "shape": shape,
                "parameters": {"binary_data_size": len(data)},
            }
            for name, datatype, shape, data in [
                ("name", "BYTES", rows, names),
                ("y", "FP32", [*rows, 4], scores),
            ]
        ]
        header = json.dumps(
            {"model_version": next(versions) if versions else "1", "outputs": outputs}
        ).encode()
        return create_response(header + names + scores, headers={JSON_LENGTH_HEADER: len(header)})

    get_responses = {
        "/v2": create_response(
            {"name": "triton", "extensions": ["binary_tensor_data", "model_configuration"]}
        ),
        "/v2/models/net": create_response({"inputs": [{"name": "x", "datatype": "FP32", "shape": shape}]}),
        "/v2/models/net/config": create_response({"max_batch_size": max_batch_size}),
    }
    server = server_factory(run_inference, get_responses)
    server.shapes = []
    return server, feint.Served(f"{server.url}/v2/models/net", rate=None)


@pytest.mark.parametrize(
    ("declared_shape", "max_batch_size", "sent"),
    [
        ([-1, 3, 8, 8], 3, [[3, 3, 8, 8], [1, 3, 8, 8]]),
        ([3, 3, 8, 8], 0, [[3, 3, 8, 8]] * 2),
        ([3, 8, 8], 0, [[3, 8, 8]] * 4),
    ],
)
def test_binary_tensors_respect_the_server_batch_size(server_factory, declared_shape, max_batch_size, sent):
    server, served = start_triton(server_factory, declared_shape, max_batch_size)
    assert has_expected_logits(query_adapter(served)) and server.shapes == sent


def test_class_names_are_decoded_from_binary_tensors(server_factory):
    _, served = start_triton(server_factory, [-1, 3, 8, 8])
    assert query_adapter(served, output="name") == [CLASS_NAMES[index] for index in LABELS]


def test_model_version_change_stops_the_run(server_factory):
    _, served = start_triton(server_factory, [-1, 3, 8, 8], versions=count(1))
    with pytest.raises(
        feint.FeintError, match=r"changed its model during the run \(versions 1, 2\).*/versions/"
    ):
        query_adapter(served, batch_size=2)


def test_shape_mismatch_is_rejected_before_any_query(server_factory):
    server, served = start_triton(server_factory, [-1, 3, 224, 224])
    with pytest.raises(feint.FeintError, match=r"\(3, 224, 224\)"):
        query_adapter(served)
    with pytest.raises(feint.FeintError, match="remove the batch axis"):
        query_adapter(feint.Served(served.url, shape=(1, 3, 8, 8), rate=None))
    assert server.queries == []


def create_signature_response(dtype, shape):
    tensor = {"dtype": dtype, "tensor_shape": {"dim": [{"size": str(size)} for size in shape]}}
    signatures = {"signature_def": {"signature_def": {"serving_default": {"inputs": {"x": tensor}}}}}
    return create_response({"model_spec": {"name": "net", "version": "12"}, "metadata": signatures})


def test_tensorflow_version_is_pinned_and_layout_is_converted(server_factory):
    def predict_batch(request):
        batch = np.array(request.parse_json()["instances"]).transpose(0, 3, 1, 2) * 0.25 + 0.5
        return create_response(
            {"predictions": [{"class": int(y.argmax()), "y": y} for y in MODEL.logits(batch)]}
        )

    server = server_factory(
        predict_batch,
        {"/v1/models/net/labels/stable/metadata": create_signature_response("DT_FLOAT", [-1, 8, 8, 3])},
    )
    served = feint.Served(f"{server.url}/v1/models/net/labels/stable:predict", rate=None)
    assert has_expected_logits(query_adapter(served, mean=0.5, std=0.25))
    assert [request.path for request in server.queries] == ["/v1/models/net/versions/12:predict"]


def test_settings_determine_the_tensor_without_metadata(server_factory):
    server = server_factory(
        lambda _: create_response({"predictions": LOGITS}),
        {"/v1/models/net/metadata": create_response(b"<html>")},
    )
    url = f"{server.url}/v1/models/net"
    query_adapter(feint.Served(url, rate=None))
    query_adapter(feint.Served(url, rate=None, dtype="uint8", input_name="x"), layout="hwc")
    plain, named = (request.parse_json()["instances"] for request in server.queries)
    assert np.array_equal(np.float32(plain), UNIT_INPUTS)
    assert np.array_equal([row["x"] for row in named], INPUTS.transpose(0, 2, 3, 1))
    assert server.queries[0].path == "/v1/models/net:predict"


def decode_png(png):
    image = Image.open(BytesIO(png), formats=["PNG"])
    return np.atleast_3d(image).transpose(2, 0, 1)


def test_tensorflow_string_input_receives_png_files(server_factory):
    def predict_batch(request):
        batch = np.stack([decode_png(b64decode(row["b64"])) for row in request.parse_json()["instances"]])
        return create_response({"predictions": MODEL.logits(batch)})

    server = server_factory(
        predict_batch, {"/v1/models/net/metadata": create_signature_response("DT_STRING", [-1])}
    )
    assert has_expected_logits(query_adapter(feint.Served(f"{server.url}/v1/models/net", rate=None)))


@pytest.mark.parametrize(
    ("predictions", "output", "expected"),
    [
        ({"class": [1], "p": [[0.2, 0.8]]}, None, [0.2, 0.8]),
        ({"class": [1], "p": [[0.2, 0.8]]}, "class", 1),
        ([{"1": 0.8, "0": 0.2}], None, [0.2, 0.8]),
        ([{"cat": 0.2, "dog": None}], None, {"cat": 0.2, "dog": None}),
        ([{"label": "dog", "score": 0.8}], None, [{"label": "dog", "score": 0.8}]),
        ([{"prediction": "dog"}], None, "dog"),
        ([[float("inf"), None]], None, [float("inf"), None]),
    ],
)
def test_prediction_formats_are_parsed(server_factory, predictions, output, expected):
    served = feint.Served(
        server_factory(lambda _: create_response({"predictions": predictions})).url + "/invocations"
    )
    assert query_adapter(served, unit_inputs=UNIT_INPUTS[:1], output=output) == [expected]


def test_class_and_confidence_are_not_parsed_as_two_scores(server_factory):
    server = server_factory(lambda _: create_response({"predictions": [{"class": 1, "confidence": 0.8}] * 4}))
    with pytest.raises(feint.FeintError, match=r"outputs are \['class', 'confidence'\]"):
        query_adapter(feint.Served(f"{server.url}/invocations"))


def test_table_is_sent_in_its_own_units(server_factory, tmp_path):
    server = server_factory(lambda _: create_response({"predictions": [[0.9, 0.1]] * 2}))
    (table := tmp_path / "loans.csv").write_text("age,income,job\n30,1234.56789,cook\n41,7.5,vet\n")
    rows = [[30, 1234.56789, "cook"], [41, 7.5, "vet"]]

    def get_request_body(served, data=table):
        run_attack(served, data, [0, 0], feint.Threat(eps=0.1), budget=1, method="auto")
        return server.queries[-1].parse_json()

    frame = {"columns": ["age", "income", "job"], "data": rows}
    assert get_request_body(feint.Served(f"{server.url}/invocations")) == {"dataframe_split": frame}
    custom = feint.Served(
        server.url, encode=lambda frame: list(frame.job), decode=lambda body: body["predictions"]
    )
    assert get_request_body(custom) == ["cook", "vet"]
    tensorflow = feint.Served(f"{server.url}/v1/models/net", rate=None)
    with pytest.raises(feint.FeintError, match="the column job contains text"):
        get_request_body(tensorflow)
    table.write_text("age,income\n30,1234.56789\n41,7.5\n")
    assert get_request_body(tensorflow) == {"instances": [row[:2] for row in rows]}


def parse_upload(request):
    content_type = request.headers["Content-Type"]
    if content_type == "application/json":
        return decode_png(b64decode(request.parse_json()["inputs"])), request.parse_json()["parameters"]
    if content_type == "image/png":
        return decode_png(request.body), None
    (part,) = message_from_bytes(f"Content-Type: {content_type}\n\n".encode() + request.body).get_payload()
    return decode_png(part.get_payload(decode=True)), part.get_param("name", header="Content-Disposition")


@pytest.mark.parametrize(
    ("settings", "extra"), [({}, None), ({"top_k": 2}, {"top_k": 2}), ({"input_name": "file"}, "file")]
)
@pytest.mark.parametrize("channels", [1, 3])
def test_image_upload_is_lossless(server_factory, settings, extra, channels):
    image = np.arange(channels * 256).astype(np.uint8).reshape(channels, 8, 32)
    space, server = (
        InputSpace(image.shape, image.dtype, "chw", 0, 255),
        server_factory(lambda _: create_response(["cat"])),
    )
    query_adapter(feint.Served(server.url, protocol="image", **settings), space, space.to_unit(image[None]))
    sent, rest = parse_upload(*server.requests)
    assert np.array_equal(sent, image) and rest == extra


def test_attack_succeeds_on_a_top_k_image_endpoint(server_factory):
    def classify_image(request):
        scores = softmax(MODEL.logits(decode_png(request.body)[None])[0])
        return create_response(
            [
                {"label": CLASS_NAMES[index], "score": scores[index]}
                for index in sorted(np.argsort(scores)[-3:])
            ]
        )

    server = server_factory(classify_image)
    data = feint.Data(INPUTS, class_names=CLASS_NAMES)
    threat = feint.Threat(access="top-k", k=3, eps=8 / 255)
    run = run_attack(
        feint.Served(server.url, protocol="image", rate=None), data, threat=threat, method="auto"
    )
    fooled = [
        (record.adversarial, label)
        for record, label in zip(run.records, LABELS, strict=True)
        if record.status == "fooled"
    ]
    assert run.clean_accuracy == 1 and len(fooled) >= 2
    assert all(MODEL.labels(image[None]) != label for image, label in fooled)
    assert len(server.requests) == sum(record.queries for record in run.records)


@pytest.mark.parametrize(
    ("sent", "output", "expected"),
    [
        ([[{"label": "cat", "score": 0.9, "box": 1}]], None, [{"label": "cat", "score": 0.9}]),
        ({"label": "cat", "ms": 3}, None, "cat"),
        ({"scores": {"cat": 1, "dog": 0.0}, "ms": 3}, "scores", {"cat": 1, "dog": 0}),
        ([], None, []),
    ],
)
def test_upload_response_formats_are_parsed(server_factory, sent, output, expected):
    served = feint.Served(server_factory(lambda _: create_response(sent)).url, protocol="image")
    assert query_adapter(served, unit_inputs=UNIT_INPUTS[:1], output=output) == [expected]


def test_error_body_with_status_200_is_rejected(server_factory):
    server = server_factory(lambda _: create_response({"error": "Model is loading", "estimated_time": 20.0}))
    with pytest.raises(feint.FeintError, match="Model is loading"):
        query_adapter(feint.Served(server.url, protocol="image", rate=None))


def test_upload_rejects_float_inputs_and_normalization(server_factory):
    served = feint.Served(server_factory().url, protocol="image")
    with pytest.raises(feint.FeintError, match="pass image files or uint8 arrays"):
        run_attack(served, UNIT_INPUTS)
    with pytest.raises(feint.FeintError, match="remove mean"):
        query_adapter(served, mean=0.5)


def test_decode_parses_a_custom_upload_response(server_factory):
    served = feint.Served(
        server_factory(lambda _: create_response(b"a cat")).url,
        protocol="image",
        decode=lambda text: text[2:].decode(),
    )
    assert query_adapter(served, unit_inputs=UNIT_INPUTS[:1]) == ["cat"]


def test_custom_format_matches_the_local_model(server_factory):
    served = feint.Served(
        server_factory(respond_as_mlflow).url,
        encode=lambda batch: {"inputs": batch / 255},
        decode=lambda response: response["predictions"],
        rate=None,
    )
    assert get_statuses(run_attack(served)) == get_statuses(run_attack(MODEL.logits))


def test_custom_bytes_are_sent_with_the_user_content_type(server_factory):
    server = server_factory(lambda _: create_response(LOGITS.tobytes()))
    functions = {"encode": np.ndarray.tobytes, "decode": lambda data: np.frombuffer(data).reshape(-1, 4)}
    assert has_expected_logits(
        query_adapter(feint.Served(server.url, headers={"content-type": "raw/pixels"}, **functions))
    )
    (request,) = server.requests
    assert (request.body, request.headers.get_all("Content-Type")) == (INPUTS.tobytes(), ["raw/pixels"])


@pytest.mark.parametrize("declared_shape", [(-1, *MODEL.shape), MODEL.shape])
def test_image_files_are_resized_to_the_declared_shape(server_factory, declared_shape, tmp_path):
    Image.new("RGB", (40, 30)).save(tmp_path / "photo.png")
    run = run_attack(start_triton(server_factory, declared_shape)[1], tmp_path, None, budget=1)
    assert tuple(run.form["shape"][:2]) == MODEL.shape[1:]


def test_null_upload_response_is_retried(server_factory):
    request_counter = count()
    server = server_factory(lambda request: create_response("ant" if next(request_counter) else None))
    assert query_adapter(feint.Served(server.url, protocol="image", rate=None)) == ["ant"] * len(UNIT_INPUTS)
