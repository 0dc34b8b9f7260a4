"""Models as Ollama keeps them, and the Modelfile that brings one back."""
