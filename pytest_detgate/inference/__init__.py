"""Running a model on a dataset: backends, image loading, caching and distribution."""
