"""Reads and writes model files: GGUF, safetensors, and the files that llama.cpp and Ollama keep."""
