"""A cached callable across pytest runs. An edit affects one of 40 images, so a spot check would rarely detect it."""

import json
import shutil
import sys
from textwrap import dedent

import pytest

from tests.support.datasets import make_box, write_file, write_yolo_dataset
from tests.support.distributions import write_distribution

POST_SOURCE = """
def keep(index):
    return index != -1

class Filter:
    @staticmethod
    def keep(index):
        return keep(index)
"""
FINDER_SOURCE = """
import sys
from importlib.machinery import PathFinder

class Finder:
    def find_spec(name, path, target=None):
        return PathFinder.find_spec(name, [{directory!r}]) if name == "app" else None

sys.meta_path.append(Finder)
"""
CONFTEST_SOURCE = """
import os, pathlib, pytest
from pytest_detgate import Model
HERE = pathlib.Path(__file__).parent
{imports}

def detect(image):
    {local_imports}
    with open(HERE / "calls.log", "a") as log:
        log.write("x")
    return [("bolt", 0.9, {box})] if {function}(image[0, 0, 0]) else []

@pytest.fixture(scope="session")
def yolo_model():
    return Model(detect, {arguments})
"""
AFFECTED_INDEX = 7
EDITED_POST_SOURCE = POST_SOURCE.replace("-1", str(AFFECTED_INDEX))


@pytest.fixture
def project(project):
    shutil.rmtree(project.path / "data")
    write_yolo_dataset(project.path / "data", {f"{index:02}.png": [(0, make_box(0))] for index in range(40)})
    write_file(project.path / "weights.bin", "weights")
    project.write_gate("min_recall(1.0)")
    write_conftest(project)
    return project


def write_conftest(
    project, imports="", local_imports="import app.post", function="app.post.keep", arguments="depends_on='weights.bin'"
):
    values = {"imports": imports, "local_imports": local_imports, "function": function, "arguments": arguments}
    project.pytester.makeconftest(CONFTEST_SOURCE.format(box=make_box(0), **values))


def write_package(directory):
    write_file(directory / "app/__init__.py", "")
    return write_file(directory / "app/post.py", POST_SOURCE)


def run_gate(project, *arguments):
    """Return the exit code, and the number of images that the callable ran on."""
    (project.path / "calls.log").unlink(missing_ok=True)
    return project.run(*arguments).ret, project.call_count


def assert_edit_invalidates_cache(project, post_path):
    assert [run_gate(project), run_gate(project)] == [(0, 40), (0, 3)]
    write_file(post_path, EDITED_POST_SOURCE)
    assert [run_gate(project), run_gate(project)] == [(1, 40), (1, 3)]


@pytest.mark.parametrize(
    "arguments",
    [
        {"imports": "import app.post", "local_imports": ""},
        {"local_imports": "from app.post import keep", "function": "keep"},
        {"imports": "from app.post import Filter", "local_imports": "", "function": "Filter.keep"},
    ],
    ids=["dotted_import", "local_import", "staticmethod"],
)
def test_callable_cache_edited_module_runs_all_images(project, arguments):
    write_conftest(project, **arguments)
    assert_edit_invalidates_cache(project, write_package(project.path))


@pytest.mark.parametrize(
    ("directory_name", "has_record"), [("site-packages", True), ("site-packages", False), ("src", False)]
)
def test_callable_cache_edited_package_outside_root_runs_all_images(
    project, tmp_path, monkeypatch, directory_name, has_record
):
    post_path = write_package(tmp_path / directory_name)
    if has_record:
        write_distribution(tmp_path / directory_name, {"app/__init__.py": "a", "app/post.py": "b"})
    monkeypatch.syspath_prepend(tmp_path / directory_name)
    assert_edit_invalidates_cache(project, post_path)


def test_callable_cache_edited_editable_install_runs_all_images(project, tmp_path, monkeypatch):
    site_directory, checkout = tmp_path / "site-packages", tmp_path / "checkout"
    write_file(site_directory / "__editable___app_finder.py", FINDER_SOURCE.format(directory=str(checkout)))
    metadata_directory = write_distribution(site_directory, {"__editable___app_finder.py": "a"})
    direct_url = {"url": checkout.as_uri(), "dir_info": {"editable": True}}
    write_file(metadata_directory / "direct_url.json", json.dumps(direct_url))
    monkeypatch.syspath_prepend(site_directory)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    write_conftest(project, "import __editable___app_finder")
    assert_edit_invalidates_cache(project, write_package(checkout))


def test_callable_cache_run_from_subdirectory_covers_root(project, monkeypatch):
    script_path = write_file(project.path / "scripts/post.py", POST_SOURCE)
    function = "runpy.run_path(str(HERE / 'scripts/post.py'))['keep']"
    write_conftest(project, "import runpy", "", function, "cache_key=1")
    project.write_ini("detgate_data = data/data.yaml", "addopts = --import-mode=importlib ..")
    monkeypatch.chdir(project.path / "data")
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path != str(project.path)])
    assert_edit_invalidates_cache(project, script_path)


def test_callable_cache_source_edited_during_run_is_not_cached(project):
    write_package(project.path)
    fixture_source = f"""
        @pytest.fixture(scope="session", autouse=True)
        def edit_source():
            if os.path.exists("edit.txt"):
                os.remove("edit.txt")
                time.sleep(0.05)  # File times are coarser than the clock.
                (HERE / "app/post.py").write_text({EDITED_POST_SOURCE!r})
    """
    write_conftest(project, f"import app.post, time\n{dedent(fixture_source)}")
    write_file(project.path / "edit.txt", "")
    assert [run_gate(project), run_gate(project)] == [(0, 40), (1, 40)]


def test_callable_cache_fresh_checkout_in_another_directory_is_cached(project, tmp_path, monkeypatch):
    write_package(project.path)
    assert run_gate(project, f"--detgate-cache-dir={tmp_path / 'cache'}") == (0, 40)
    project.path = shutil.copytree(project.path, tmp_path / "checkout", copy_function=shutil.copy)
    monkeypatch.chdir(project.path)
    assert run_gate(project, f"--detgate-cache-dir={tmp_path / 'cache'}") == (0, 3)


@pytest.mark.slow
def test_callable_cache_xdist_and_bytecode_files_keep_key(project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE")
    write_package(project.path)
    project.write_tests("@pytest.mark.min_precision(1.0)\ndef test_other(): ...", "tests/test_other")
    assert [run_gate(project, "-n2"), run_gate(project, "-n2")] == [(0, 40), (0, 3)]
    assert project.run("test_it.py", subprocess=True).ret == 0
    assert project.call_count == 6


def test_cache_key_changed_environment_variable_runs_all_images(project, monkeypatch):
    function = "(lambda index: str(index) != os.environ['DROPPED_INDEX'])"
    write_conftest(project, "", "", function, "cache_key=os.environ['DROPPED_INDEX']")
    results = []
    for index in (-1, -1, AFFECTED_INDEX, -1):
        monkeypatch.setenv("DROPPED_INDEX", str(index))
        results.append(run_gate(project))
    assert results == [(0, 40), (0, 3), (1, 40), (0, 3)]


def test_spot_check_unlisted_change_gives_same_verdict_on_every_run(project, tmp_path):
    function = "(lambda index: str(index) not in (HERE / 'dropped.txt').read_text().split())"
    write_conftest(project, "", "", function)
    write_file(project.path / "dropped.txt", "")
    assert run_gate(project, f"--detgate-cache-dir={tmp_path / 'cache'}") == (0, 40)
    write_file(project.path / "dropped.txt", " ".join(map(str, range(1, 40, 3))))
    caches = [shutil.copytree(tmp_path / "cache", tmp_path / f"cache{index}") for index in range(8)]
    assert len({run_gate(project, f"--detgate-cache-dir={cache}") for cache in caches}) == 1
