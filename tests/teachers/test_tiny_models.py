"""The Hugging Face loaders on tiny random models, against the same models on one row at a time."""

import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import raydata_feed as rf
from raydata_feed.columns.block import Block
from raydata_feed.columns.fit import as_columns, fit_inferred
from raydata_feed.huggingface._architectures import DECODERS, ENCODERS
from raydata_feed.storage.folder import Folder
from raydata_feed.teachers.cache import KnowledgeCache
from tests.processes import missing
from tests.promises import epochs, read
from tests.teachers.echo import label_in_refusal

PAD, END, VOCABULARY, LONGEST = 1, 2, 99, 64
SIZES = {
    32: "hidden_size d_model n_embd embedding_size dim hidden_dim d_inner intermediate_size "
    "ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size pooler_hidden_size "
    "word_embed_proj_dim true_hidden_size intra_bottleneck_size out_hidden_size",
    2: "num_hidden_layers n_layer n_layers encoder_layers decoder_layers num_attention_heads "
    "n_head n_heads num_heads encoder_attention_heads decoder_attention_heads eos_token_id "
    "num_key_value_heads num_experts_per_tok linear_num_key_heads linear_num_value_heads",
    16: "head_dim d_head linear_key_head_dim linear_value_head_dim",
    8: "rotary_dim sliding_window",
    4: "num_experts num_local_experts",
    1: "pad_token_id depth",
    0: "bos_token_id",
    0.2: "initializer_range",
    VOCABULARY: "vocab_size",
    LONGEST: "n_positions max_position_embeddings",
}
RNG = np.random.default_rng(0)
ROWS = [[*RNG.integers(3, VOCABULARY, n - 1).tolist(), END] for n in (40, 9, 33, 33, 21, 5)]


def small_config(kind, changes):
    default = kind()
    known = default.to_dict()
    settings = {n: size for size, names in SIZES.items() for n in names.split() if n in known}
    for name in kind.sub_configs:
        if part := getattr(default, name, None):
            settings[name] = small_config(type(part), {}).to_dict()
    if "text_config" in settings:
        settings.pop("pad_token_id", None)
    if layers := known.get("layer_types"):
        settings["layer_types"] = [layers[0], layers[-1]]
    return kind(**settings | changes)


class Tiny:
    def __init__(self, folder, model_type, is_causal, **changes):
        try:
            import transformers
        except ImportError:
            missing('needs the extra "huggingface"')
        kind = "AutoModelForCausalLM" if is_causal else "AutoModelForSequenceClassification"
        known = getattr(transformers, kind)._model_mapping._model_mapping
        if model_type not in known:
            missing(f"transformers {transformers.__version__} has no {kind} for {model_type}")
        torch.manual_seed(0)
        config = small_config(transformers.CONFIG_MAPPING[model_type], changes)
        self.model = getattr(transformers, kind).from_config(config).float().eval()
        self.model.save_pretrained(folder)
        self.folder, self.is_causal = folder, is_causal
        self.load = rf.huggingface.causal_lm if is_causal else rf.huggingface.classifier

    def teacher(self, inputs=None, **options):
        return rf.Teacher(self.load(self.folder), inputs, version=1, **options)

    @torch.no_grad()
    def alone(self, rows, **more):
        each = [self.model(input_ids=torch.tensor([ids]), **more).logits[0] for ids in rows]
        return (torch.cat if self.is_causal else torch.stack)(each).numpy()

    def assert_alone(self, logits, rows=ROWS, mask=None):
        logits = getattr(logits, "values", logits)
        if self.is_causal and mask is not None:
            logits = logits.reshape(mask.size, -1)[mask.reshape(-1)]
        np.testing.assert_allclose(logits, self.alone(rows), atol=2e-4, rtol=1e-3)


@pytest.fixture
def tiny(tmp_path):
    return lambda *arguments, **changes: Tiny(tmp_path / "model", *arguments, **changes)


def padded(value=PAD, side="right", rows=ROWS):
    return rf.Ragged(np.concatenate(rows), np.cumsum([0, *map(len, rows)])).pad(value, side=side)


ODD_CLASSIFIERS = ["convbert", "fnet", "gemma3", "mobilebert", "nystromformer", "qwen3_5", "xlnet"]
SWEEP = [(name, False) for name in (*sorted(ENCODERS | DECODERS), *ODD_CLASSIFIERS)]
SWEEP += [(name, True) for name in ("bloom", "gemma3", "gpt2", "llama", "mamba", "mixtral", "opt")]


@pytest.mark.parametrize(("model_type", "is_causal"), SWEEP)
def test_a_batch_scores_as_its_rows_do_alone(model_type, is_causal, tiny):
    model = tiny(model_type, is_causal)
    teacher = model.teacher()
    model.assert_alone(teacher({"ids": ROWS})["logits"])
    ids, mask = padded(0, "left")
    model.assert_alone(teacher({"ids": ids, "mask": mask})["logits"], mask=mask)


@pytest.mark.parametrize(("model_type", "is_causal"), [("gpt2", True), ("bert", False)])
def test_padding_of_every_kind(model_type, is_causal, tiny):
    model = tiny(model_type, is_causal)
    teacher = model.teacher()
    for side in ("left", "right"):
        ids, mask = padded(side=side)
        holes = {"ids": np.insert(ids, 3, 50, axis=1), "mask": np.insert(mask, 3, False, axis=1)}
        model.assert_alone(teacher(holes)["logits"], mask=holes["mask"])
        for batch in (
            {"ids": ids},
            {"attention_mask": mask, "input_ids": ids},
            {"slot0": ids, "slot1": mask.astype("float32")},
            {"ids": ids.tolist(), "attention_mask": mask.tolist()},
        ):
            model.assert_alone(teacher(batch)["logits"], mask=mask)
    with pytest.raises(rf.SchemaError, match="sequences of token ids seem padded with 1"):
        teacher({"ids": padded(side="left")[0].tolist()})
    for value in (0, END):
        with pytest.raises(rf.SchemaError, match=f"seem padded with {value}, .* pads with 1"):
            teacher({"ids": padded(value, "left")[0]})
    together, alone = (teacher({"ids": rows, "mask": rows}) for rows in ([[], [1] * 9], [[], [1]]))
    np.testing.assert_allclose(together["logits"][0], alone["logits"][0], atol=1e-5)


def test_a_second_input_that_is_no_mask_is_refused(tiny):
    teacher, (ids, mask) = tiny("gpt2", True).teacher(), padded()
    for second, why in (
        ({"positions": mask.cumsum(1) - 1}, "values other than 0 and 1"),
        ({"rejected": ids[::-1]}, "values other than 0 and 1"),
        ({"rejected": ROWS[::-1]}, "not one number for each token"),
        ({"label": np.ones(len(ids), int)}, "not one number for each token"),
        ({"loss_mask": mask}, "its name says that it is something else"),
        ({"answer": mask & (np.arange(40) > 2)}, "leaves out tokens that are no padding"),
    ):
        with pytest.raises(rf.SchemaError, match=rf'{why}.*inputs=\["chosen"\]'):
            teacher({"chosen": ids, **second})
    with pytest.raises(rf.SchemaError, match="not one number for each token"):
        teacher({"chosen": ROWS, "rejected": ROWS[::-1]})
    with pytest.raises(rf.SchemaError, match="must be one or two texts, or token ids"):
        teacher({"a": ids, "b": mask, "c": mask})


def test_token_types_reach_the_model(tiny):
    model, types = tiny("bert", False), [[0] * 4 + [1] * 5]
    made = model.teacher()({"ids": ROWS[1:2], "token_type_ids": types})["logits"]
    expected = model.alone(ROWS[1:2], token_type_ids=torch.tensor(types))
    np.testing.assert_allclose(made, expected, atol=1e-5)
    assert not np.allclose(made, model.alone(ROWS[1:2]), atol=1e-3)


@pytest.mark.parametrize("pad", [None, 98])
def test_a_gpt2_classifier_whose_rows_end_in_id_0_or_hold_its_padding_id(pad, tiny):
    model = tiny("gpt2", False, pad_token_id=pad, bos_token_id=98, eos_token_id=98)
    rows, teacher = [[98, 6, 98, 7, 0], [5, 6, 7, 8, 1]], model.teacher()
    model.assert_alone(teacher({"ids": np.array(rows)})["logits"], rows)
    model.assert_alone(teacher({"ids": [*rows, [4, 0]]})["logits"], [*rows, [4, 0]])
    for ids in (padded(0)[0], padded(98, "left")[0]):
        with pytest.raises(rf.SchemaError, match=r"seem padded with .* send their attention mask"):
            teacher({"ids": ids})


def test_a_clients_one_zero_of_padding_is_not_taken_for_a_token(tiny):
    model = tiny("gpt2", False, bos_token_id=98)
    service = model.teacher("ids")._backend
    rows = Block({"ids": np.array([[5, 6, 7], [5, 6, 0]])}, np.arange(2))
    assert len(service.score(rows)) == 2
    with pytest.raises(rf.SchemaError, match="seem padded with 0"):
        service.score(rows, is_from_slots=True)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlnet"])
def test_a_model_that_sees_ahead_is_no_causal_one(model_type, tiny):
    with pytest.raises(rf.SchemaError, match="is not a causal language model"):
        tiny(model_type, True, initializer_range=0.02).teacher()({"ids": ROWS})


def test_bert_as_a_decoder_is_causal(tiny):
    model = tiny("bert", True, is_decoder=True)
    model.assert_alone(model.teacher()({"ids": ROWS})["logits"])


@pytest.mark.parametrize(
    ("model_type", "most"), [("bert", 64), ("roberta", 62), ("gemma3", 64), ("xlnet", None)]
)
def test_the_limit_is_what_the_model_takes(model_type, most, tiny):
    model, rows = tiny(model_type, False), [[5] * (most or 300)]
    model.assert_alone(model.teacher()({"ids": rows})["logits"], rows)
    if most:
        with pytest.raises(rf.SchemaError, match=f"{most + 1} tokens, but the model takes {most}"):
            model.teacher()({"ids": [[5] * (most + 1)]})


def test_a_long_neighbour_does_not_change_a_short_rows_positions(tiny):
    rope = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = tiny("phi3", True, original_max_position_embeddings=24, rope_scaling=rope)
    model.assert_alone(model.teacher()({"ids": ROWS})["logits"])


def test_big_bird_chooses_its_attention_for_each_row(tiny):
    model = tiny("big_bird", False, block_size=2, num_random_blocks=1)
    made = model.teacher()({"ids": ROWS})["logits"]
    for ids, logits in zip(ROWS, made, strict=True):
        model.model.base_model.set_attention_type("block_sparse")
        model.assert_alone(logits[None], [ids])


def segments_in(rows):
    return [
        [token for token, at in zip(ids, numbers, strict=True) if at == number]
        for ids, numbers in zip(rows["ids"], rows["segment_ids"], strict=True)
        for number in range(1, max(numbers) + 1)
    ]


@pytest.mark.parametrize("inputs", ["ids", ["ids", "positions"], ["ids", "segment_ids"], None])
def test_packed_rows_score_each_segment_alone_and_later_epochs_come_from_the_cache(
    inputs, tiny, cache
):
    model = tiny("gpt2", True)
    packed = rf.from_arrays({"ids": ROWS}).shuffle().pack("ids", 32, pad=-100)
    feed = packed.distill(model.teacher(inputs), cache)
    rows = read(feed)
    model.assert_alone(
        np.array(rows["logits"]), segments_in(rows), np.array(rows["segment_ids"]) > 0
    )
    shutil.rmtree(model.folder)
    assert len(epochs(packed.distill(model.teacher(inputs), cache).batch(99), 3)) == 3


def test_a_packed_row_may_be_longer_than_a_classifier_takes(tiny):
    model = tiny("roberta", False)
    rows = read(rf.from_arrays({"ids": ROWS}).pack("ids", 100).distill(model.teacher("ids")))
    model.assert_alone(np.concatenate(rows["logits"]), segments_in(rows))


def test_a_cache_knows_a_model_by_its_name_options_and_files(tiny, cache):
    model, rows = tiny("gpt2", True), rf.from_arrays({"ids": ROWS[1:2]})

    def teacher(load=rf.huggingface.causal_lm, name=model.folder, **options):
        return rf.Teacher(load(name, **options), "ids", version=1)

    expected = read(rows.distill(teacher(token="hunter2"), cache))
    same = teacher(name=f"{model.folder}/", token="x", device_map="cuda", revision="main")
    assert read(rows.distill(same, cache)) == expected
    assert not any(b"hunter2" in file.read_bytes() for file in cache.glob("*/*"))
    others = [{"name": "other/model"}, {"revision": "v2"}, {"dtype": torch.bfloat16}]
    others += [{"max_length": 5}, {"load": rf.huggingface.classifier}]
    assert len({label_in_refusal(rows, teacher(**options), cache) for options in others}) == 1
    model.model.lm_head.weight.data *= 2
    model.model.save_pretrained(model.folder)
    with pytest.raises(rf.ArgumentError, match=r"this one differs in model\.safetensors"):
        read(rows.distill(teacher(), cache))


def served_of_earlier_entries(model, given, cache, load=None):
    """Return whether each row is served from a folder with no record, whose logits are all 7."""
    teacher = rf.Teacher(load, None, version=1) if load else model.teacher()
    columns = fit_inferred(as_columns(given, ""), "", str)
    block = Block(columns, np.arange(len(given["ids"])))
    opened = KnowledgeCache(Folder.of(cache, None), teacher._backend.spec, block.schema)
    shape = (*np.shape(given["ids"]), VOCABULARY) if model.is_causal else (len(block), 2)
    sevens = Block({"logits": np.full(shape, 7, "float32")}, block.ids)
    opened._store(opened.stem).put(opened.keys_of(columns), sevens, pytest.fail, {})
    logits = read(rf.from_arrays(given).distill(teacher, cache))["logits"]
    return [bool(np.equal(row, 7).all()) for row in logits]


@pytest.mark.parametrize(
    ("model_type", "is_served"),
    [("bert", True), ("gpt2", True), ("gemma3", False), ("xlnet", False)],
)
def test_earlier_entries_of_a_classifier_that_scored_its_padding_are_not_served(
    model_type, is_served, tiny, cache
):
    served = served_of_earlier_entries(tiny(model_type, False), {"ids": ROWS}, cache)
    assert served == [is_served] * len(ROWS)


def test_nor_are_those_of_rows_that_were_padded_on_the_left(tiny, cache):
    ids, model = np.array([[5, 6, 7], [5, 6, PAD], [PAD, 5, 6]]), tiny("gpt2", True)
    for given in ({"ids": ids}, {"ids": ids, "mask": ids != PAD}):
        assert served_of_earlier_entries(model, given, cache) == [True, True, False]
    with pytest.raises(rf.SchemaError, match="values other than 0 and 1"):
        served_of_earlier_entries(model, {"ids": ids, "rejected": ids[::-1]}, cache)


def test_nor_are_those_of_bert_as_a_causal_model(tiny, cache):
    with pytest.raises(rf.SchemaError, match="is not a causal language model"):
        served_of_earlier_entries(tiny("bert", True), {"ids": np.array([[5, 6, 7]])}, cache)


def load_named(name, **options):
    """Load a model as a user might."""
    from raydata_feed.huggingface import causal_lm

    load = causal_lm(name, **options)
    print("loading", name)
    return load()


class Holder:
    def __init__(self, folder):
        self.ready = rf.huggingface.causal_lm(folder)

    def load(self):
        return self.ready()

    def __call__(self):
        return load_named(self.ready.name, max_length=9)


def in_a_function(folder):
    args = SimpleNamespace(model=folder)

    def load():
        return rf.huggingface.causal_lm(args.model)()

    return load


def with_its_own_scoring(folder):
    def load():
        model = load_named(folder)

        def score(batch):
            return {"logits": model(batch)["logits"].float()}

        return score

    return load


def in_a_lambda(folder):
    return lambda: load_named(folder)


WRAPPERS = [in_a_function, with_its_own_scoring, in_a_lambda, Holder]
WRAPPERS += [lambda folder: Holder(folder).load, lambda folder: partial(load_named, folder)]
LEFT_AND_RIGHT = np.array([[5, 6, 7], [5, 6, PAD], [PAD, 5, 6]])


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapped_loader_is_served_only_the_sound_earlier_entries(wrap, tiny, cache):
    model, ids = tiny("gpt2", True), LEFT_AND_RIGHT
    load, given = wrap(str(model.folder)), {"ids": ids, "mask": ids != PAD}
    assert served_of_earlier_entries(model, given, cache, load) == [True, True, False]
    (model.folder / "model.safetensors").unlink()
    logits = read(rf.from_arrays(given).distill(rf.Teacher(load, None, version=1), cache))["logits"]
    model.assert_alone(np.array(logits[2][1:]), [[5, 6]])


def with_other_inputs(folder):
    def load():
        model = load_named(folder)
        return lambda batch: model({"ids": batch["ids"][:, ::-1].copy()})

    return load


def by_a_branch(folder):
    loads = {"small": [rf.huggingface.causal_lm(folder)]}

    def load():
        if folder:
            return loads["small"][0]()

    return load


def with_no_source(folder):
    return eval("lambda: rf.huggingface.causal_lm(folder)()", {"rf": rf, "folder": folder})


def loaded_already(folder):
    model = load_named(folder)
    return lambda: model


def from_a_module_not_imported(folder):
    def load():
        import models_beside

        return models_beside.load(folder)

    return load


@pytest.mark.parametrize(
    "wrap",
    [with_other_inputs, by_a_branch, with_no_source, loaded_already, from_a_module_not_imported],
)
def test_a_wrapper_that_cannot_be_read_is_served_no_earlier_entry(
    wrap, tiny, cache, tmp_path, monkeypatch
):
    code = "import raydata_feed as rf\ndef load(name): return rf.huggingface.causal_lm(name)()"
    (tmp_path / "models_beside.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    model, given = tiny("gpt2", True), {"ids": LEFT_AND_RIGHT[:1]}
    assert served_of_earlier_entries(model, given, cache, wrap(str(model.folder))) == [False]


def test_a_load_that_uses_no_loader_of_ours_is_served_all_earlier_entries(tiny, cache):
    model = tiny("gpt2", True)
    network = model.model

    def load():
        import transformers

        raise AssertionError((transformers.AutoModel, network, rf.Ragged))

    assert served_of_earlier_entries(model, {"ids": LEFT_AND_RIGHT}, cache, load) == [True] * 3
