import pytest

from pytest_detgate.utils.concurrency import read_cpu_quota
from tests.support.datasets import write_file


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_read_cpu_quota_cgroup_files_returns_cpu_count(tmp_path, files, expected):
    for name, content in files.items():
        write_file(tmp_path / name, content)
    assert read_cpu_quota(tmp_path) == expected
