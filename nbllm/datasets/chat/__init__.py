"""Turns records into tokens, through the chat template."""
