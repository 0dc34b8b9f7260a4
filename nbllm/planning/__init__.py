"""Decides where a job's tensors go and how much runs at once, before anything is allocated."""
