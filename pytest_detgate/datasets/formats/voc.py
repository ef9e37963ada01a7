"""The reader for Pascal VOC XML, as labelImg, CVAT, VoTT, Roboflow and supervision write it."""

from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from ..files import read_head
from . import annotation_files
from .annotation_files import ImageLabels, LabeledShape, LabelFileFormat, parse_attribute_value, parse_numbers
from .parsed_dataset import ParsedDataset


def read_voc(source: Path, label_directory: Path, split: str, image_directory: Path | None) -> ParsedDataset:
    hint = "Each <object> needs a <name> and a <bndbox>. Correct them."
    file_format = LabelFileFormat(".xml", is_voc_label_file, _read_file, hint)
    return annotation_files.read_label_files(file_format, source, label_directory, split, image_directory)


def is_voc_label_file(path: str) -> bool:
    """Return whether `path` is VOC XML or a corrupt file, and not CVAT's <annotations> or unrelated XML."""
    if not path.lower().endswith(".xml"):
        return False
    head = read_head(path).replace(b"\0", b"")
    return b"<annotations" not in head and (b"<annotation" in head or b">" not in head)


def _read_file(path: str) -> ImageLabels:
    document = annotation_files.read_xml(path)
    if document.tag != "annotation":
        raise ValueError(f"its root is <{document.tag}>, not <annotation>")
    size = annotation_files.parse_size(document.findtext("size/width"), document.findtext("size/height"))
    objects = document.findall("object")  # Direct children only, because a <part> is not an object.
    shapes = [_parse_object(element, number) for number, element in enumerate(objects, 1)]
    return ImageLabels(document.findtext("filename", "").strip(), size, shapes)


def _parse_object(element: Element, number: int) -> LabeledShape:
    class_name = (element.findtext("name") or "").strip()
    if not class_name:
        raise ValueError(f"object {number} has no <name>")
    if element.find("bndbox") is None:
        raise ValueError(f"object {number} has no <bndbox>, only <{'>, <'.join(child.tag for child in element)}>")
    coordinates = [element.findtext(f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
    box = annotation_files.parse_box(coordinates, f"the <bndbox> of object {number}")
    vertices = [child.text for child in element.iterfind("polygon/*") if child.tag[1:].isdecimal()]
    attributes = _parse_attributes(element)
    rotation = element.findtext("attributes/attribute[name='rotation']/value", "").strip()
    if rotation.lstrip("-").replace(".", "", 1).isdecimal():  # CVAT's angle, not a custom attribute of that name.
        shape = annotation_files.create_rectangle(class_name, box, float(rotation))
        del attributes["rotation"]
    elif len(vertices) >= 6:  # Roboflow and supervision write <x1>, <y1>, <x2> and so on.
        points = np.reshape(parse_numbers(vertices, f"the <polygon> of object {number}"), (-1, 2))
        shape = LabeledShape(class_name, box, [points.ravel().tolist()])
    else:
        shape = LabeledShape(class_name, box)
    return shape._replace(attributes=attributes, is_ignored=attributes.get("difficult") in (True, "1", "1.0"))


def _parse_attributes(element: Element) -> dict[str, object]:
    leaves = [child for child in element if child.tag != "name" and not len(child)]
    attributes: dict[str, object] = {child.tag: parse_attribute_value(child.text) for child in leaves}
    for flag in ("truncated", "occluded", "difficult"):
        if attributes.get(flag) in ("0", "1"):
            attributes[flag] = attributes[flag] == "1"
    for attribute in element.iterfind("attributes/attribute"):
        attributes[attribute.findtext("name", "")] = parse_attribute_value(attribute.findtext("value"))
    return attributes
