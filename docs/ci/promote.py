"""Move an MLflow model's `champion` alias to its `challenger` version, if that version passes the gates.

Run it from the directory in which you run pytest: python promote.py MODEL_NAME
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts

WEIGHTS_PATH = "best.pt"  # Relative to the artifacts of a model version.


def get_version(client: MlflowClient, model_name: str, alias: str) -> str:
    aliases = client.get_registered_model(model_name).aliases
    if alias not in aliases:
        sys.exit(f"Not promoted: {model_name} has no alias '{alias}'. Assign it to a version in the registry.")
    return str(aliases[alias])


def download_weights(model_name: str, version: str, directory: Path) -> Path:
    """Download `version`, and return its weights. They are renamed so that the reports show the version."""
    artifact_directory = download_artifacts(f"models:/{model_name}/{version}", dst_path=str(directory / version))
    weights = Path(artifact_directory, WEIGHTS_PATH)
    if not weights.exists():
        sys.exit(f"Not promoted: version {version} of {model_name} has no {WEIGHTS_PATH}. Check WEIGHTS_PATH.")
    return weights.rename(weights.with_name(f"v{version}-{weights.name}"))


def run_gates(model: Path, baseline: Path, report_path: Path) -> None:
    """Exit unless pytest passes and a gate has compared with `baseline`."""
    flags = [f"--detgate-model={model}", f"--detgate-baseline={baseline}", f"--detgate-json={report_path}"]
    if exit_code := subprocess.call([sys.executable, "-m", "pytest", *flags]):
        sys.exit(f"Not promoted: pytest exited with code {exit_code}.")
    comparisons = json.loads(report_path.read_bytes())["baselines"] if report_path.exists() else []
    if not any(comparison["baseline"] == baseline.name for comparison in comparisons):
        sys.exit("Not promoted: no gate compared with the champion. Add or select a test with no_regression.")


def promote_challenger(model_name: str) -> None:
    client = MlflowClient()
    # The aliases can move during the run, so every later step uses these version numbers.
    champion, challenger = (get_version(client, model_name, alias) for alias in ("champion", "challenger"))
    if challenger == champion:
        print(f"Version {challenger} of {model_name} is already the champion.")
        return
    with tempfile.TemporaryDirectory() as directory:
        model, baseline = (download_weights(model_name, version, Path(directory)) for version in (challenger, champion))
        run_gates(model, baseline, Path(directory, "report.json"))
    if (latest := get_version(client, model_name, "champion")) != champion:
        sys.exit(f"Not promoted: the champion changed from version {champion} to {latest} during the run. Run again.")
    client.set_registered_model_alias(model_name, "champion", challenger)
    print(f"Promoted version {challenger} of {model_name}. The previous champion was version {champion}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_name", help="the name of the registered model")
    promote_challenger(parser.parse_args().model_name)
