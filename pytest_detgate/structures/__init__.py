"""Data structures that all layers share: columns of labels and detections, geometries, class names and metadata."""
