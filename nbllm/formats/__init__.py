"""Model files: GGUF and safetensors in, GGUF out."""
