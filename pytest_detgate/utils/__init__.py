"""General-purpose helpers that know nothing about object detection."""
