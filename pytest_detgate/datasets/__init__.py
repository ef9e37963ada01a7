"""Loading of datasets and saved predictions. Nothing here writes to a dataset's directory."""
