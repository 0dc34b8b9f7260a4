"""The ways of learning, one module each. `settings.training.METHODS` lists them."""
