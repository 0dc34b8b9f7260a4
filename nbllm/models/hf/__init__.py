"""Converts to and from the folders that transformers and PEFT save. Neither library is needed."""
