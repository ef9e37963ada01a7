"""Matching, metrics, error analysis and statistics. Everything here works on NumPy columns and reads no files."""
