"""The request and response formats of model servers, one module per protocol."""
