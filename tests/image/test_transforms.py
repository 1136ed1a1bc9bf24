"""Sizes, crops and pixels beside Pillow's, which torchvision uses, and the functions in feeds."""

import json
import pickle
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import raydata_feed as rf
from raydata_feed.image._transforms import random_box
from tests.image.pictures import applied, encoded, noise, photograph, write_folder
from tests.processes import run_python
from tests.promises import check_promises

EXAMPLE = Path(__file__).parents[2] / "examples" / "image_classifier.py"
USUAL = (0.08, 1.0), (3 / 4, 4 / 3)


def assert_like_pillow(ours, part):
    theirs = Image.fromarray(part).resize(ours.shape[1::-1], Image.Resampling.BILINEAR)
    difference = np.abs(ours.astype(int) - theirs)
    assert difference.max() <= 2 and difference.mean() < 0.4


def test_crops_of_a_photograph_have_pillows_pixels():
    crop, data = rf.image.random_resized_crop("data", 224), encoded(photograph(), "JPEG")
    whole = applied(rf.image.decode("data"), data)
    for seed in range(30):
        top, left, height, width = random_box(427, 640, np.random.default_rng(seed), *USUAL)
        ours = applied(crop, data, seed)
        assert ours.shape == (224, 224, 3) and ours.flags.writeable
        assert_like_pillow(ours, whole[top : top + height, left : left + width])
        assert np.array_equal(ours, applied(crop, whole, seed))


def test_any_resize_is_antialiased_as_pillows_is():
    rng = np.random.default_rng(0)
    for seed in range(200):
        height, width, *size = (2 ** rng.uniform(0, 8, 4)).astype(int).tolist()
        image = noise(height, width, seed)[::-1, ::-1]
        ours = applied(rf.image.resize("data", size), image)
        theirs = Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR)
        assert ours.shape == (*size, 3) and np.abs(ours.astype(int) - theirs).max() <= 2


@pytest.mark.parametrize(
    ("function", "given", "made"),
    [
        (rf.image.resize("data", 256), (375, 500), (256, 341)),
        (rf.image.resize("data", [20]), (59, 30), (39, 20)),
        (rf.image.resize("data", 256, max_size=300), (375, 500), (225, 300)),
        (rf.image.resize("data", 8, max_size=10), (1, 500), (1, 10)),
        (rf.image.decode("data", max_side=256), (500, 375), (256, 192)),
        (rf.image.decode("data", max_side=256), (20, 30), (20, 30)),
        (rf.image.decode("data", max_side=4), (1, 300), (1, 4)),
        (rf.image.random_resized_crop("data", (5, 7)), (1, 1), (5, 7)),
    ],
    ids=str,
)
def test_sizes(function, given, made):
    assert applied(function, noise(*given)).shape == (*made, 3)


def test_a_central_crop_rounds_and_pads_as_torchvisions_does():
    image = noise(9, 7)
    assert np.array_equal(applied(rf.image.center_crop("data", 4), image), image[2:6, 2:6])
    padded = np.zeros((2, 10, 3), np.uint8)
    padded[:, 1:8] = image[4:6]
    assert np.array_equal(applied(rf.image.center_crop("data", (2, 10)), image), padded)


def test_boxes_are_distributed_as_torchvisions():
    """The figures are from 8,000 calls of `RandomResizedCrop.get_params` in torchvision 0.28."""
    rng = np.random.default_rng(0)
    boxes = np.array([random_box(375, 500, rng, *USUAL) for _ in range(8000)])
    assert np.allclose(boxes.mean(axis=0), [52.3, 109.2, 269.8, 281.4], atol=3)
    assert np.allclose(boxes.std(axis=0), [50.5, 80.4, 69.1, 85.8], atol=3)
    assert boxes[:, :2].min() == 0
    assert (boxes[:, :2] + boxes[:, 2:]).max(axis=0).tolist() == [375, 500]
    assert random_box(30, 900, rng, *USUAL) == (0, 430, 30, 40)
    assert random_box(900, 30, rng, *USUAL) == (430, 0, 40, 30)


def test_a_flip_mirrors_its_share_of_images():
    image, flip = noise(2, 3), rf.image.random_flip("data", 0.25)
    made = [applied(flip, image, seed) for seed in range(400)]
    mirrored = sum(np.array_equal(each, image[:, ::-1]) for each in made)
    assert 70 < mirrored < 130
    assert mirrored + sum(np.array_equal(each, image) for each in made) == 400


def augmented(feed, size=4, **options):
    crop = rf.image.random_resized_crop("data", size, **options)
    return feed.random_map(crop).random_map(rf.image.random_flip("data"))


def test_the_promises_hold_from_shards_of_pixels_and_files_give_the_same(tmp_path):
    images = [noise(5 + n, 20 - n, n) for n in range(10)]
    files = rf.read_files(write_folder(tmp_path / "files", images), label=True)
    files.map(rf.image.decode("data")).write_recordio(
        tmp_path / "shards", num_workers=0, rows_per_shard=3
    )
    stored = rf.read_recordio(tmp_path / "shards")

    check_promises(augmented(stored.shuffle()).batch(4), rows=10)
    first, again, later = (
        augmented(feed).batch(10).batch_at(0, epoch)["data"]
        for feed, epoch in ((files, 0), (stored, 0), (stored, 1))
    )
    assert np.array_equal(first, again) and not np.array_equal(first, later)


@pytest.mark.new_readers
def test_opencv_has_one_thread_in_a_reader():
    def threads(batch):
        return sys.modules["cv2"].getNumThreads()

    assert list(augmented(three_images()).batch(3).loader(1, collate=threads)) == [1]


def three_images():
    return rf.from_arrays({"data": np.arange(3 * 9 * 9 * 3).astype("uint8").reshape(3, 9, 9, 3)})


def test_stored_state_resumes_with_the_same_crops():
    stored = json.loads((Path(__file__).parent / "state_v2.json").read_text())
    with augmented(three_images().shuffle()).batch(1).loader(0) as loader:
        loader.load_state_dict(stored["state"])
        assert np.allclose([batch["data"][0, ..., 0] for batch in loader], stored["red"], atol=2)


def test_state_and_knowledge_are_refused_for_other_settings(tmp_path):
    def wrapped(function):
        return lambda sample, rng: function(sample, rng)

    def makers():
        image = rf.image
        return [
            *(image.decode("data", **o) for o in ({}, {"max_side": 4}, {"upright": False})),
            *(image.resize("data", size) for size in (4, (4, 4))),
            *(image.center_crop("data", 4, max_pixels=most) for most in (100, 200)),
            *(image.random_flip("data", p) for p in (0.5, 0.25)),
            image.random_resized_crop("data", 4),
            image.random_resized_crop("data", 4, scale=(0.5, 1)),
            image.random_resized_crop("data", 4, ratio=(1, 1)),
        ]

    def state_of(function):
        with three_images().random_map(function).batch(1).loader(0) as loader:
            return json.dumps(loader.state_dict())

    for wrap in (lambda function: function), wrapped:
        states = [state_of(wrap(function)) for function in makers()]
        assert len(set(states)) == len(states)
        assert states == [state_of(wrap(pickle.loads(pickle.dumps(each)))) for each in makers()]

    def taught(function):
        def load():
            return lambda batch: {"mean": [function({"x": x})["x"].mean() for x in batch["data"]]}

        teacher = rf.Teacher(load, ["data"], version=1)
        return three_images().distill(teacher, cache=tmp_path).batch(3).batch_at(0)["mean"]

    assert np.array_equal(*(taught(rf.image.center_crop("x", size)) for size in (4, [4, 4])))
    for other in (rf.image.center_crop("x", 5), rf.image.resize("x", (4, 4))):
        with pytest.raises(rf.ArgumentError, match="other arguments"):
            taught(other)


def test_mistakes_are_named():
    image, feed = rf.image, three_images()
    for mistake, message in (
        (lambda: image.resize(224, "data"), "size must be"),
        (lambda: image.decode({"data": b""}), "name of a field first"),
        (lambda: image.center_crop("data", 0), "size must be at least 1"),
        (lambda: image.center_crop("data", (3, 4, 4)), r"\(height, width\)"),
        (lambda: image.resize("data", (4, 4), max_size=9), "one number as size"),
        (lambda: image.resize("data", 8, max_size=4), "max_size must be at least 8"),
        (lambda: image.random_resized_crop("data", 4, scale=(1, 0.5)), "scale must be two"),
        (lambda: image.random_resized_crop("data", 4, ratio=(0, 1)), "ratio must be above 0"),
        (lambda: image.random_flip("data", 2), "p must be"),
        (lambda: feed.map(image.random_flip("data")).schema, "pass it to random_map"),
        (lambda: feed.map(image.decode("date"), on_error="skip").schema, "did you mean 'data'"),
    ):
        with pytest.raises(rf.FeedError, match=message):
            mistake()


def test_the_libraries_are_imported_only_for_a_function_and_their_lack_is_explained():
    code = """if True:
        import os, sys
        from raydata_feed import *
        print({"cv2", "PIL", "simplejpeg", "cykooz_resizer"} & set(sys.modules))
        sys.modules["cv2"] = None
        try:
            image.decode("data")
        except ResourceError as error:
            print(error)
        del sys.modules["cv2"]
        os.environ.pop("OMP_NUM_THREADS", None)
        import cv2
        cv2.setNumThreads(3)
        image.decode("data")
        print(cv2.getNumThreads())
    """
    output = run_python("-c", code).stdout
    assert re.fullmatch(r"set\(\)\n.*'raydata-feed\[image\]'.*cv2.*\n3\n", output)


def test_the_example_learns_and_scores_each_view_once(tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    images = [
        photograph(name)[top : top + 240 : 4, left : left + width : 4].copy()
        for name in ("china", "flower")
        for top, left, width in rng.integers((50, 100, 200), (180, 250, 320), (20, 3))
    ]
    flags = ["--size=16", "--epochs=12", "--batch-size=8", "--views=2", "--workers=0"]
    monkeypatch.setattr("sys.argv", ["", str(write_folder(tmp_path, images)), *flags])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    output = capsys.readouterr().out
    teacher, student = map(float, re.findall(r"accuracy ([\d.]+)%", output))
    scored, cached = map(int, re.search(r"scored (\d+) rows.*served (\d+)", output).groups())
    assert min(teacher, student) >= 85
    # The rows that show the types are from before the split, so up to 8 are held-out ones.
    assert 32 < scored <= 2 * 32 + 8 and scored + cached >= 12 * 32
