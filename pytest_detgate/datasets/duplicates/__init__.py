"""Detection of duplicate images, within one dataset or between two.

`search` finds identical files and cached results without importing OpenCV. For the other images, `near_duplicates`
retrieves candidates by their `features`, and `comparison` checks each pair on thumbnails and then on decoded images.
"""
