"""Installed Python packages, as an installer writes them."""

from tests.support.datasets import write_file


def write_distribution(site_directory, digests):
    """Write the RECORD of `app`, with the digest of each relative path, and return its metadata directory."""
    rows = "".join(f"{path},sha256={digest},1\n" for path, digest in digests.items())
    return write_file(site_directory / "app-1.0.dist-info/RECORD", rows).parent
