"""How gradients move the weights. Each is listed in `settings.training.OPTIMIZERS`."""
