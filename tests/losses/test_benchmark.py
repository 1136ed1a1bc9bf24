"""The benchmark must work at once when a GPU is at hand, so it is tried without one."""

import runpy
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_both_forms_of_each_loss_run_and_agree(monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(sys, "argv", ["losses.py", "--small"])
    try:
        main = runpy.run_path(str(BENCHMARKS / "losses.py"))["main"]
    finally:
        sys.modules.pop("measuring", None)
    own = main.__globals__
    own["in_fresh_process"] = lambda _, *arguments: own["measure"](*arguments)
    sys.argv += ["--tokens", "9", "--losses", *own["LOSSES"]]
    main()
    assert capsys.readouterr().out.count("| `") == 6
