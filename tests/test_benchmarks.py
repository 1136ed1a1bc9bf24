"""The GPU benchmark must work at once when a GPU is at hand, so it is tried without one."""

import runpy
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.slow
def test_every_measure_of_the_gpu_benchmark_runs_on_the_cpu(monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--device", "cpu", "--small"])
    try:
        runpy.run_path(str(BENCHMARKS / "gpu.py"))["main"]()
    finally:
        for script in BENCHMARKS.glob("*.py"):
            sys.modules.pop(script.stem, None)
    _, _, *rows = (line.split("|") for line in capsys.readouterr().out.splitlines() if "|" in line)
    measures = "Pixels", "dense", "tokens", "graphs", "MLP", "ResNet-50", "readers", "0.5B", "BERT"
    for measure, (_, title, _, ours, theirs, *_) in zip(measures, rows, strict=True):
        assert measure in title
        assert float(ours.replace(",", "")) > 0 and float(theirs.replace(",", "")) > 0
