"""The geometries that can be evaluated. Settings import this module, so it uses only the standard library."""

from enum import StrEnum


class Geometry(StrEnum):
    BOX = "box"
    MASK = "mask"
    OBB = "obb"
    KEYPOINTS = "keypoints"

    def __repr__(self) -> str:
        """Return the value as users write it, because it appears in messages, cache keys and fingerprints."""
        return repr(self.value)

    @property
    def similarity_name(self) -> str:
        return {"box": "IoU", "mask": "mask IoU", "obb": "rotated IoU", "keypoints": "OKS"}[self]

    @property
    def plural_name(self) -> str:
        return {"box": "boxes", "mask": "masks", "obb": "rotated boxes", "keypoints": "keypoints"}[self]
