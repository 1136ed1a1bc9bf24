"""Runs the benchmarks, one at a time, and writes what they print into the performance page.

    python benchmarks/publish.py [NAME ...]

The output of NAME.py replaces the lines between `<!-- NAME -->` and `<!-- end -->`.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
ARGUMENTS = {"throughput": ["--chart", PAGE.with_suffix(".svg")]}
SECTION = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def publish(name: str) -> None:
    command = [sys.executable, HERE / f"{name}.py", *ARGUMENTS.get(name, [])]
    output = subprocess.check_output(command, text=True).strip()
    print(output, flush=True)
    section = f"<!-- {name} -->\n\n{output}\n\n<!-- end -->"
    PAGE.write_text(
        SECTION.sub(lambda old: section if old[1] == name else old[0], PAGE.read_text())
    )


def main() -> None:
    names = SECTION.findall(PAGE.read_text())
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"by default all of {', '.join(names)}")
    chosen = parser.parse_args().names or names
    if unknown := set(chosen) - set(names):
        parser.error(f"the page has no section {min(unknown)}")
    for name in chosen:
        publish(name)


if __name__ == "__main__":
    main()
