import os

# Read when onnxruntime is imported, which these tests do in their own process.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
