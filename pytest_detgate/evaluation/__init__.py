"""From a model and a dataset to an `Evaluation`."""
