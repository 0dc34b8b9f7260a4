"""What a job settles before it allocates anything: where its tensors go, and how much runs at once."""
