"""The implementations of `Detector` and `Backend`."""
