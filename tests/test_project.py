"""The project as a user meets it: the import, the examples, the manual's code and the installs."""

import gc
import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from tests.huggingface.conftest import offline_and_alone  # noqa: F401
from tests.processes import run_python, write_script
from tests.promises import write_parquet

ROOT = Path(__file__).parents[1]


def test_a_feed_with_no_reader_loads_neither_ray_nor_torch():
    code = """if True:
        import sys
        import raydata_feed as rf
        list(rf.from_items([{"x": 1}]).map(dict).shuffle().batch(1).loader(0))
        print([name for name in ("ray", "torch") if name in sys.modules])
    """
    assert run_python("-c", code).stdout.strip() == "[]"


def test_the_sst2_example_reaches_75_percent(sst2, same_cluster):
    output = run_python(ROOT / "examples" / "sst2.py", *sst2, env=same_cluster).stdout
    assert float(re.findall(r"accuracy ([\d.]+)% on 872 rows", output)[-1]) >= 75


def test_the_demo_learns_the_digits(same_cluster):
    output = run_python(ROOT / "examples" / "digits.py", env=same_cluster).stdout
    *_, teacher, student = map(float, re.findall(r"accuracy ([\d.]+)%", output))
    assert teacher >= 95 and student >= 92
    assert "to 4 shards" in output and "is the same" in output


def run_here(script, *arguments):
    """Run a script in this process, which has imported torch and attached to Ray already."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", [str(script), *map(str, arguments)])
        runpy.run_path(str(script), run_name="__main__")
    gc.collect()  # This closes the loaders that the script has left open.


@pytest.mark.slow
def test_gin_learns_mutag_from_our_batches(graph_data, capsys):
    """Always naming the larger class gives 66%."""
    example = ROOT / "examples" / "mutag_gin.py", graph_data / "gin" / "MUTAG" / "MUTAG.txt"
    run_here(*example, "--epochs", "10", "--loaders", "feed")
    output = capsys.readouterr().out
    assert float(re.findall(r"best epoch \(\d+\) ([\d.]+)%", output)[0]) >= 80


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_HERE = {"batching", "diagnosis", "feeds", "graphs", "images", "json", "loading", "objects"}
RUN_HERE |= {"serving", "shards", "sources", "steering", "trainers"}
"""These pages need no interpreter of their own."""


@pytest.mark.parametrize(
    "page", [str(page.relative_to(ROOT)) for page in PAGES if "```python" in page.read_text()]
)
@pytest.mark.usefixtures("reused_readers")
def test_the_manuals_code_runs(page, tmp_path, same_cluster, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    write_parquet(
        tmp_path / "reviews" / "a.parquet", {"text": ["a b", "c"] * 50, "label": [0, 1] * 50}
    )
    for folder in ("train/cat", "train/dog", "valid/dog"):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("RGB", (40, 30), "teal").save(tmp_path / folder / "a.jpg")
    code = "\n".join(blocks)
    if Path(page).stem in RUN_HERE:
        monkeypatch.chdir(tmp_path)
        run_here(write_script(tmp_path, code))
    else:
        run_python("-c", code, cwd=tmp_path, env=None if page == "README.md" else same_cluster)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_a_feed_outside_the_checkout(route, tmp_path):
    target, source = tmp_path / "installed", tmp_path / "source"
    shutil.copytree(ROOT / "raydata_feed", source / "raydata_feed")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    elif shutil.which("git"):
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], ["commit", "-m", "A copy"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        package = f"git+{source.as_uri()}"
    else:
        pytest.skip("needs git")
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run_python("-m", "pip", "install", *offline, "--target", target, package)
    shutil.rmtree(source)
    code = """if True:
        import raydata_feed as rf
        def where(row):
            import raydata_feed
            return {"file": raydata_feed.__file__}
        feed = rf.from_arrays({"n": [1]}).map(where).batch(1)
        print(next(iter(feed.loader(READERS)))["file"][0])
    """.replace("READERS", "1" if route == "wheel" else "0")
    output = run_python(
        "-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(target)}
    ).stdout
    assert Path(output.strip()) == target / "raydata_feed" / "__init__.py"
    assert (target / "raydata_feed" / "py.typed").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_links_and_source_files_exist(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, f"{target}#{anchor}"
    sources = [f"/{path}" for path in ROOT.glob("[!.]*/**/*.py")]
    for path in re.findall(r"`(\w+/[\w/]+\.py)`", text):
        assert any(source.endswith(f"/{path}") for source in sources), path
