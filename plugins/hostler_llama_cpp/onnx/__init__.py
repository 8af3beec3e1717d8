"""The onnx backend. It has llama-cpp's converter and tokenizer, and computes with ONNX Runtime."""
