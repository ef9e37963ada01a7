"""Terminal output and report files. Every format renders the same `SessionResults`."""
