"""benchmarks/training.py runs, at a tiny size."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks/training.py"


def test_a_bundles_fused_loss_is_timed_beside_a_peer_that_agrees(bundle_folder):
    choices = ["--rows", "ignored", "--peers", "torch", "--bundle", bundle_folder]
    command = [sys.executable, SCRIPT, "--tiny", "--json", *choices]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    (result,) = json.loads(printed)["results"]
    assert list(result["seconds"]) == ["tvmops", "torch"]
    assert result["differences"]["torch"] < 1e-4
    assert result["goals"]["torch"]["found"] == result["speedups"]["torch"]
