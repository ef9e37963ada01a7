"""Gates: the markers, their evaluation, and their results."""
