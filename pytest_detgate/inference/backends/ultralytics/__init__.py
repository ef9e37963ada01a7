"""The Ultralytics backend. No other package imports Ultralytics or torch."""
