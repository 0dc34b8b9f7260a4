"""Rounds a model to a narrow type so that its outputs on some data change least."""
