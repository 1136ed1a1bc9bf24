"""Runs the benchmarks, one at a time, and writes what they print into the manual.

The output of NAME.py replaces the lines between `<!-- NAME -->` and `<!-- end -->`, in the
performance page and in the README. Further options go to each benchmark, as in
`publish.py throughput --workloads images`, which keeps the last run's figures of other workloads.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

from measuring import IS_SMALL, README

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "performance.md"
KEPT = ROOT / "build" / "throughput.json"
ARGUMENTS = {"throughput": ["--chart", PAGE.with_suffix(".svg"), "--keep", KEPT]}
SECTION = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def write(page: Path, name: str, text: str) -> None:
    section = f"<!-- {name} -->\n{text.strip()}\n<!-- end -->"
    page.write_text(
        SECTION.sub(lambda old: section if old[1] == name else old[0], page.read_text())
    )


def publish(name: str, options: list[str]) -> bool:
    """Return whether it succeeded. One that prints both its parts is written even if it did not."""
    command = [sys.executable, ROOT / "benchmarks" / f"{name}.py", *ARGUMENTS.get(name, [])]
    began = time.perf_counter()
    run = subprocess.run([*command, *options], stdout=subprocess.PIPE, text=True)
    print(f"{run.stdout}\n{name} took {time.perf_counter() - began:.0f} s\n", flush=True)
    tables, _, headline = run.stdout.partition(README)
    if headline or not run.returncode:
        write(PAGE, name, tables)
        write(ROOT / "README.md", name, headline)
    return not run.returncode


def main() -> None:
    names = SECTION.findall(PAGE.read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of {', '.join(names)}")
    args, options = parser.parse_known_args()
    if IS_SMALL:
        parser.error("figures of --small mean nothing; pass it to a benchmark itself")
    if unknown := set(args.names) - set(names):
        parser.error(f"the page has no section {min(unknown)}")
    if failed := [name for name in args.names or names if not publish(name, options)]:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
