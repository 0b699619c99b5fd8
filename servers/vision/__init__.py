"""An HTTP server for image models, around ONNX Runtime."""
