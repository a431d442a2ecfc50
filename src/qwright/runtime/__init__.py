"""Running models, and the samples to run them on. Nothing else imports onnxruntime."""
