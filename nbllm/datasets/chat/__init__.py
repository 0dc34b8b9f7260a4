"""From records to tokens, through the chat template."""
