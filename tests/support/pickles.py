"""Objects whose pickles run code, for testing that untrusted checkpoints are rejected."""

import os


class DirectoryCreator:
    """An object that creates the directory `path` when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o777, True)
