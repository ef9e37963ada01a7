"""The baseline file, and the pairing of an evaluation with a baseline entry or with another model."""
