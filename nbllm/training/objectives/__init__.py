"""What a run minimizes. Each is listed in `settings.training.OBJECTIVES`."""
