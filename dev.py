"""Install whatever is missing, then run one job: `python dev.py JOB [arguments]`.

  example  gate the example project
  test     run the tests; `--quick` leaves out the torch, browser, download, docs and slow tests
  lint     run the linters and the type checker
  bench    run the benchmarks
  oldest   test with the oldest supported Ultralytics releases; `--quick` runs a small part of that
  package  install without extras on the latest Python, and gate a copy of the example

Packages go into the active virtual environment if it has the Python in `.python-version`, and otherwise into `.venv`.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
LATEST_PYTHON_VERSION = "3.15"  # ONNX Runtime has no build for it, so it cannot install the extras.
SCRIPT_DIRECTORY = "pytest_detgate/reporting/html/script"
EXTRAS = ["fast", "dev", "bench"]  # Each includes those before it.
PARALLEL_PYTEST = ["pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=loadgroup"]
QUICK_SELECTION = ["-m", "not (torch or browser or download or docs or slow)"]
LINTERS = [
    ["ruff", "check", "."],
    ["ruff", "format", "--check", "."],
    ["mypy", "--strict"],
    ["lint-imports"],
    ["deno", "lint", "--quiet", SCRIPT_DIRECTORY],
    ["deno", "fmt", "--check", "--quiet", SCRIPT_DIRECTORY],
]
OLDEST_RELEASES = ["ultralytics==8.3.253", "ultralytics==8.4.0"]
QUICK_ULTRALYTICS_TESTS = ["loading", "predictor", "ignored_arguments", "privacy"]
ULTRALYTICS_TESTS = [*QUICK_ULTRALYTICS_TESTS, "precision", "postprocessing", "backend", "families"]


def get_python_version(python):
    """Return a version such as "3.14", or None if `python` does not run, as with an inactive pyenv shim."""
    try:
        command = [python, "-c", "import sys; print(*sys.version_info[:2], sep='.')"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None


def find_python(version):
    candidates = [sys.executable, *(shutil.which(f"python{version}", path=path) for path in os.get_exec_path())]
    for python in filter(None, candidates):
        if get_python_version(python) == version:
            return python
    sys.exit(
        f"This needs Python {version}, but python{version} is not on PATH. "
        f"Install it, for example with `uv python install {version}`, and run this command again."
    )


def get_program(environment, name):
    return environment / ("Scripts" if os.name == "nt" else "bin") / name


def create_environment(environment, version):
    subprocess.run([find_python(version), "-m", "venv", environment], check=True)


def prepare_environment(extra):
    """Return a virtual environment with `PYTHON_VERSION` in which the plugin is installed with `extra`."""
    active = sys.prefix if sys.prefix != sys.base_prefix else os.environ.get("VIRTUAL_ENV")
    if active and get_python_version(get_program(Path(active), "python")) == PYTHON_VERSION:
        environment = Path(active)
    else:
        environment = ROOT / ".venv"
        if not environment.exists():
            create_environment(environment, PYTHON_VERSION)
        elif get_python_version(get_program(environment, "python")) != PYTHON_VERSION:
            sys.exit(f"{environment} does not have Python {PYTHON_VERSION}. Delete it, and run this command again.")

    digest = hashlib.sha256(os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    record = environment / "detgate-installed"
    if not record.exists() or record.read_text() not in [f"{digest} {name}" for name in EXTRAS[EXTRAS.index(extra) :]]:
        print(f"Installing pytest-detgate[{extra}] into {environment}. torch takes a few minutes.", flush=True)
        install_plugin(environment, "--editable", f"{ROOT}[{extra}]")
        record.write_text(f"{digest} {extra}")
    return environment


def install_packages(environment, *arguments):
    subprocess.run([get_program(environment, "python"), "-m", "pip", "install", "--quiet", *arguments], check=True)


def install_plugin(environment, *arguments):
    install_packages(environment, *arguments)
    if subprocess.run([get_program(environment, "python"), "-c", "import cv2"], capture_output=True).returncode:
        # Slim systems lack the display libraries that opencv-python links to.
        install_packages(environment, "--force-reinstall", "--no-deps", "opencv-python-headless")


def run_program(environment, name, *arguments, directory=ROOT, variables=None):
    """Return the exit code."""
    command = [get_program(environment, name), *arguments]
    return subprocess.call(command, cwd=directory, env={**os.environ, **(variables or {})})


def split_quick_flag(arguments):
    return "--quick" in arguments, [argument for argument in arguments if argument != "--quick"]


def run_example(arguments):
    yield run_program(prepare_environment("fast"), "pytest", *arguments, directory=ROOT / "example_project")


def run_tests(arguments):
    is_quick, arguments = split_quick_flag(arguments)
    yield run_program(prepare_environment("dev"), *PARALLEL_PYTEST, *(QUICK_SELECTION if is_quick else []), *arguments)


def run_linters(arguments):
    environment = prepare_environment("dev")
    for command in LINTERS:
        yield run_program(environment, *command, *arguments, variables={"DENO_NO_UPDATE_CHECK": "1"})


def run_benchmarks(arguments):
    yield run_program(prepare_environment("bench"), "python", "-m", "benchmarks", *arguments)


def run_oldest_releases(arguments):
    """Put each release into a directory ahead of the environment, so that torch is not installed again."""
    environment, (is_quick, arguments) = prepare_environment("dev"), split_quick_flag(arguments)
    names = QUICK_ULTRALYTICS_TESTS if is_quick else ULTRALYTICS_TESTS
    tests = [f"tests/inference/backends/ultralytics/test_{name}.py" for name in names]
    for release in OLDEST_RELEASES:
        directory = environment / "detgate-oldest" / release
        if not directory.exists():
            install_packages(environment, "--no-deps", "--target", directory, release)
        shutil.rmtree(directory / "tests", ignore_errors=True)  # Ultralytics ships its own, which would hide ours.
        print(f"Testing with {release}", flush=True)
        yield run_program(environment, *PARALLEL_PYTEST, *tests, *arguments, variables={"PYTHONPATH": str(directory)})


def run_installed_package(arguments):
    with tempfile.TemporaryDirectory() as temporary_directory:
        environment, project = Path(temporary_directory, "venv"), Path(temporary_directory, "example")
        create_environment(environment, LATEST_PYTHON_VERSION)
        print(f"Installing pytest-detgate with Python {LATEST_PYTHON_VERSION}. torch takes a few minutes.", flush=True)
        install_plugin(environment, ROOT)
        shutil.copytree(ROOT / "example_project", project, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        needs_onnx_runtime = "--deselect=test_trays.py::test_the_export_agrees"
        yield run_program(environment, "pytest", needs_onnx_runtime, *arguments, directory=project)


JOBS = {
    "example": run_example,
    "test": run_tests,
    "lint": run_linters,
    "bench": run_benchmarks,
    "oldest": run_oldest_releases,
    "package": run_installed_package,
}


def main(job=None, *arguments):
    if job not in JOBS:
        return __doc__
    try:
        failures = [exit_code for exit_code in JOBS[job](arguments) if exit_code]
    except subprocess.CalledProcessError as error:
        return f"`{' '.join(map(str, error.cmd))}` failed with exit code {error.returncode}. See its output above."
    return failures[0] if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
