"""MLflow's scoring server, which provides no metadata about its model."""

from functools import partial
from typing import Any

from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.models.config import Model
from feint.classifiers.models.remote.client import RemoteClient
from feint.classifiers.models.remote.connection import create_json_body
from feint.classifiers.models.remote.protocols.tensors import (
    TensorSpec,
    create_input_converter,
    create_tensor_adapter,
    format_tensor_advice,
    parse_predictions,
)
from feint.classifiers.table_space import TableSpace
from feint.core.arrays import Array


def create_adapter(client: RemoteClient, model: Model, space: InputSpace, batch_size: int) -> ModelAdapter:
    """Return an adapter that sends tables with column names as data frames, and other inputs as tensors."""
    served = client.served

    def send_request(request: Any, row_count: int, advice: str) -> Any:
        parse_output = partial(parse_predictions, row_count=row_count, output=model.output)
        return client.send_query(served.redacted_url, create_json_body(request), parse_output, advice)

    def send_tensor(batch: Array) -> Any:
        inputs = {served.input_name: batch} if served.input_name else batch
        return send_request({"inputs": inputs}, len(batch), format_tensor_advice(batch))

    def send_data_frame(batch: Array) -> Any:
        assert isinstance(space, TableSpace)
        frame = space.to_frame(batch).to_dict("split", index=False)
        advice = "feint sent the table as a data frame; use the column names of the model's signature"
        return send_request({"dataframe_split": frame}, len(batch), advice)

    tensor_settings = (served.shape, served.dtype, served.input_name, model.mean, model.std)
    if _has_column_names(space) and all(setting is None for setting in tensor_settings):
        return ModelAdapter(
            send_data_frame, takes_raw=True, batch_size=batch_size, identity={"output": model.output}
        )
    return create_tensor_adapter(
        create_input_converter(TensorSpec(), model, space), send_tensor, batch_size, output=model.output
    )


def _has_column_names(space: InputSpace) -> bool:
    return isinstance(space, TableSpace) and not all(map(str.isdigit, space.feature_names))
