import pytest

from tests.support.datasets import write_file


@pytest.fixture
def recorded(project):
    """A project with a `no_regression` gate and its recorded baseline."""
    write_file(project.path / ".gitignore", "calls.log\n.pytest_cache\nstd*\n")
    project.write_gate("no_regression")
    project.run("--detgate-update-baseline").assert_outcomes(passed=1)
    project.baseline_path = project.path / "detgate-baseline.json"
    project.review_path = project.path / "detgate-baseline.md"
    return project
