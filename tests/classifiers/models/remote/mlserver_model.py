"""The linear classifier as an MLServer model. This file runs in MLServer's environment."""

import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec, StringCodec
from mlserver.types import InferenceResponse

CLASS_NAMES = ["ant", "bee", "cat", "dog"]


class Linear(MLModel):
    async def load(self):
        self.weights = np.load("weights.npy")
        return True

    async def predict(self, payload):
        batch = self.decode_request(payload)  # an array only if the request names its content type
        if self.name == "channels-last":
            batch = batch.transpose(0, 3, 1, 2) / 255
        if batch.shape[1:] != (3, 8, 8):
            raise ValueError(f"wrong shape {batch.shape}")
        logits = (batch.reshape(len(batch), -1).astype(np.float64) - 0.5) @ self.weights
        labels = logits.argmax(axis=1)
        outputs = [
            NumpyCodec.encode_output("label", labels),
            NumpyCodec.encode_output("logits", logits * (np.nan if self.name == "broken" else 1)),
            StringCodec.encode_output("name", [CLASS_NAMES[label] for label in labels], use_bytes=False),
        ]
        return InferenceResponse(model_name=self.name, model_version=self.version, outputs=outputs)
