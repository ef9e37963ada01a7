"""Readers for label formats. Each returns a `ParsedDataset`, and is imported only when its format is loaded."""
