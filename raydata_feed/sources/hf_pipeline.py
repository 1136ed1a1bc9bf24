"""The steps inside a Hugging Face `IterableDataset`, which form a tree of its private classes.

`datasets` will divide any of them among workers, but for many that changes the rows: each part
then takes, counts or runs out on its own. So only steps that are known to be safe are divided.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import xxhash

from raydata_feed.errors import ArgumentError
from raydata_feed.sources.value_sample import sample_of_data_set
from raydata_feed.usercode.bound_values import bound_values
from raydata_feed.usercode.exclusions import Purpose
from raydata_feed.usercode.objects import is_instance

_DIVISIBLE = {
    "ExamplesIterable",
    "ArrowExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "FormattedExamplesIterable",
    "SelectColumnsIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}
_SPANS_SHARDS = "with_indices", "batched", "drop_last_batch"
_SETTINGS = (
    *_SPANS_SHARDS,
    *("n", "num_times", "step", "offset", "buffer_size", "max_input_shards", "column_names"),
    *("batch_size", "input_columns", "remove_columns", "probabilities", "stopping_strategy"),
)
_NO_OPTIONS = "name", "version", "data_dir", "data_files", "gen_kwargs", "features", "generator"
_STORED = "_raydata_feed_stored"


class Pipeline:
    """A data set's steps. Each pass gets a copy of them, since they keep their position."""

    def __init__(self, dataset: Any) -> None:
        if dataset._distributed:
            raise ArgumentError(
                "from_huggingface needs the whole data set, since a loader gives each rank its "
                "share of every batch; leave out split_dataset_by_node"
            )
        if dataset.epoch or dataset._starting_state_dict:
            raise ArgumentError(
                "from_huggingface needs a data set that is at its start; call set_epoch and "
                "load_state_dict on the feed's loader, and not on the data set"
            )
        self._root, self._tokens = dataset._ex_iterable, dataset._token_per_repo_id
        steps = list(_steps(self._root))
        if any(map(_lacks_seed, steps)):
            raise ArgumentError(
                "the data set is shuffled or interleaved with no seed, so each rank and each run "
                "would get other batches; pass seed=0 to its shuffle or interleave_datasets"
            )
        self.stored_shards: int = self._root.num_shards
        self.num_shards = self.stored_shards if all(map(_is_divisible, steps)) else 1
        self.gives_arrow = bool(self._root.iter_arrow)

    def description(self) -> list[Any]:
        """Return plain data that tells its steps and their input from others. It runs none."""
        return list(map(_described, _steps(self._root)))

    def examples(self, shard: int) -> Iterator[dict[str, Any]]:
        return (example for _, example in self._fresh(shard))

    def tables(self, shard: int, features: Any) -> Iterator[Any]:
        """Yield Arrow tables of these features, if it `gives_arrow`."""
        from datasets.iterable_dataset import FormattedExamplesIterable

        typed = FormattedExamplesIterable(self._fresh(shard), None, features, self._tokens)
        return (table for _, table in typed.iter_arrow())

    def _fresh(self, shard: int) -> Any:
        root = self._root
        if self.num_shards > 1:
            root = root.shard_data_sources(self.num_shards, shard)
        root = _copied(root, is_watched=False)
        root._init_state_dict()
        return root


def encoded(value: Any) -> Any:
    """Return a value with each image or recording as `datasets` stores it: as bytes or a path."""
    if isinstance(value, dict):
        return {name: encoded(member) for name, member in value.items()}
    if isinstance(value, list):
        return value if set(map(type, value)) <= {int, float, str} else list(map(encoded, value))
    if not is_instance(value, "PIL.Image.Image"):
        return getattr(value, "_hf_encoded", value)
    stored, pixels = getattr(value, _STORED, (None, None))
    if stored and pixels == _digest(value):
        return stored
    from datasets.features.image import image_to_bytes

    # A copy has no format, so it is saved with no loss.
    return {"bytes": image_to_bytes(value.copy()), "path": None}


def _steps(step: Any) -> Iterator[Any]:
    yield step
    inner = [step.ex_iterable] if hasattr(step, "ex_iterable") else []
    for each in getattr(step, "ex_iterables", inner):
        yield from _steps(each)


def _is_divisible(step: Any) -> bool:
    spans_shards = any(getattr(step, name, False) for name in _SPANS_SHARDS)
    return type(step).__name__ in _DIVISIBLE and not spans_shards


def _lacks_seed(step: Any) -> bool:
    """NumPy gives a generator with no seed one of 128 random bits."""
    bits = getattr(getattr(step, "generator", None), "bit_generator", None)
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**64


def _described(step: Any) -> list[Any]:
    held = vars(step)
    described = [
        type(step).__name__,
        {name: repr(held[name]) for name in _SETTINGS if name in held},
    ]
    if "generator" in held:
        described.append(repr(step.generator.bit_generator.state))
    read = held.get("generate_examples_fn") or held.get("generate_tables_fn")
    config = getattr(getattr(read, "__self__", None), "config", None)
    data = [held.get("kwargs"), held.get("fn_kwargs"), _options_of(config)]
    fn = _function_of(step) or getattr(config, "generator", None)
    code = fn and [getattr(_bare(fn), "__name__", ""), bound_values(fn, Purpose.SOURCE)]
    return [*described, list(map(sample_of_data_set, data)), code]


def _options_of(config: Any) -> dict[str, Any]:
    """Return the options of `load_dataset` that were set. Other versions have other defaults."""
    return {
        name: value
        for name, value in getattr(config, "__dict__", {}).items()
        if name not in _NO_OPTIONS and repr(value) != repr(getattr(type(config), name, None))
    }


def _function_of(step: Any) -> Any:
    return getattr(step, "mask_function", None) or getattr(step, "function", None)


def _bare(fn: Any) -> Any:
    return _bare(fn.func) if isinstance(fn, functools.partial) else fn


def _copied(step: Any, is_watched: bool) -> Any:
    """Copy the tree. Files are decoded only where the user's code watches what comes out."""
    step = copy.copy(step)
    if type(step).__name__ == "FormattedExamplesIterable" and step.features:
        members = copy.deepcopy(dict(step.features))
        _set_decoding(members, is_watched)
        step._features = type(step.features)(members)
    if fn := _function_of(step):
        is_watched |= not str(getattr(_bare(fn), "__module__", "")).startswith("datasets.")
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = _copied(step.ex_iterable, is_watched)
    if hasattr(step, "ex_iterables"):
        step.ex_iterables = [_copied(each, is_watched) for each in step.ex_iterables]
    return step


def _set_decoding(feature: Any, is_watched: bool) -> None:
    if isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            _set_decoding(inner, is_watched)
    elif hasattr(feature, "feature"):
        _set_decoding(feature.feature, is_watched)
    elif (kind := type(feature).__name__) == "Image" and is_watched:
        feature.decode_example = functools.partial(_decoded, copy.copy(feature))
    elif hasattr(feature, "decode") and kind != "Json" and not is_watched:
        feature.decode = False


def _decoded(feature: Any, stored: Any, **options: Any) -> Any:
    """Decode an image, and note its bytes, which `encoded` returns if it is still unchanged."""
    image = feature.decode_example(stored, **options)
    if image is not stored:
        setattr(image, _STORED, (stored, _digest(image)))
    return image


def _digest(image: Any) -> object:
    return image.size, image.mode, image.getpalette(), xxhash.xxh3_64_intdigest(image.tobytes())
