"""A dataset of 100 images whose labels, bytes and detections a test can change individually."""

from tests.support.datasets import format_yolo_row, make_box, write_file, write_image, write_yolo_dataset

CLASS_NAMES = ["car", "van", "bus", "minivan"]
CAR, VAN, BUS, MINIVAN = range(4)


class StreetScene:
    """Every image has a car. Images 0 to 9 have a van, 50 to 54 have a bus, and 90 to 99 are in `night/`."""

    def __init__(self, project):
        self.project, self.root = project, project.path / "street"
        self.image_names = [f"{'night' if index >= 90 else 'day'}/{index:02}.png" for index in range(100)]
        labels = [[(CAR, make_box(0))] for _ in self.image_names]
        for index in range(10):
            labels[index].append((VAN, make_box(1)))
        for index in range(50, 55):
            labels[index].append((BUS, make_box(2)))
        self.detections = [[(CLASS_NAMES[cls], 0.9, box) for cls, box in rows] for rows in labels]
        write_yolo_dataset(self.root, dict(zip(self.image_names, labels, strict=True)), CLASS_NAMES)
        project.write_ini("detgate_data = street/data.yaml")
        project.write_detections(self.detections)

    def get_image_path(self, index):
        return self.root / "images/val" / self.image_names[index]

    def get_label_path(self, index):
        return (self.root / "labels/val" / self.image_names[index]).with_suffix(".txt")

    def add_images(self, count, is_detected=True):
        """Add `count` images with a car to `day/`."""
        for index in range(len(self.image_names), len(self.image_names) + count):
            self.image_names.append(f"day/{index}.png")
            write_image(self.get_image_path(index), index)
            write_file(self.get_label_path(index), format_yolo_row(CAR, make_box(0)))
            self.detections.append([("car", 0.9, make_box(0))] if is_detected else [])
        self.project.write_detections(self.detections)

    def reencode_images(self, indices):
        """Change the bytes of the images, but not their pixels."""
        for path in map(self.get_image_path, indices):
            write_file(path, path.read_bytes() + b"\0")

    def remove_images(self, indices):
        for index in indices:
            self.get_image_path(index).unlink()
            self.get_label_path(index).unlink()

    def relabel_objects(self, indices, old_class, new_class):
        """Change labels of `old_class` to `new_class`, or delete them if it is None."""
        for path in map(self.get_label_path, indices):
            rows = [line.split() for line in path.read_text().splitlines()]
            rows = [[str(new_class), *row[1:]] if row[0] == str(old_class) else row for row in rows]
            write_file(path, "".join(" ".join(row) + "\n" for row in rows if row[0] != "None"))

    def drop_detections(self, indices, class_name):
        for index in indices:
            self.detections[index] = [detection for detection in self.detections[index] if detection[0] != class_name]
        self.project.write_detections(self.detections)
