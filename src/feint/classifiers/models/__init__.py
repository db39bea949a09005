"""Model adapters: one batch interface for ONNX, torch, Hugging Face, scikit-learn and remote classifiers."""
