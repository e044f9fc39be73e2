"""Writing an encoder classifier in the layouts of transformers, sentence-transformers and ONNX."""
