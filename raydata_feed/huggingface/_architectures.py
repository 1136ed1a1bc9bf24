"""Read from a model's config and layers how it treats padding, and how long its rows may be."""

from typing import Any

NO_LIMIT = 2**31
_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")

ENCODERS = {"albert", "bart", "bert", "camembert", "deberta", "deberta-v2", "distilbert"}
ENCODERS |= {"electra", "modernbert", "mpnet", "roberta", "xlm-roberta"}
DECODERS = {"bloom", "falcon", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gptj"}
DECODERS |= {"llama", "mistral", "mixtral", "olmo2", "opt", "phi", "phi3", "qwen2", "qwen3"}
DECODERS |= {"qwen3_moe", "smollm3", "stablelm", "starcoder2"}


def ignores_padding(config: Any) -> bool:
    """Return whether masked padding on the right is known to leave the model's outputs alone."""
    has_own_code = bool(getattr(config, "auto_map", None))
    return config.model_type in ENCODERS | DECODERS and not has_own_code


def vocabulary_size(model: Any) -> int:
    try:
        return len(model.get_input_embeddings().weight)
    except NotImplementedError:  # Canine hashes its ids, and so takes any.
        return NO_LIMIT


def most_tokens(model: Any) -> int:
    config = model.config.get_text_config()
    limits = (getattr(config, name, None) for name in _LIMITS)
    most: int = next((limit for limit in limits if limit and limit > 0), NO_LIMIT)  # XLNet has -1.
    for rope in _ropes(config, "yarn"):
        trained = rope.get("original_max_position_embeddings") or most
        most = max(most, int(trained * (rope.get("factor") or 1)))
    for name, layer in model.named_modules():
        skipped = getattr(layer, "padding_idx", None)
        if (
            name.endswith(".position_embeddings")
            and skipped is not None
            and hasattr(layer, "weight")
        ):
            # RoBERTa and its kin number their positions from after the padding id.
            most = min(most, len(layer.weight) - skipped - 1)
    return most


def short_rows(config: Any) -> int:
    """Return the most tokens of a call before LongRoPE gives all its rows other frequencies."""
    config = config.get_text_config()
    for rope in _ropes(config, "longrope"):
        name = "original_max_position_embeddings"
        return rope.get(name) or getattr(config, name, None) or NO_LIMIT
    return NO_LIMIT


def _ropes(config: Any, kind: str) -> list[dict[str, Any]]:
    """Return the settings of rotary positions of that kind, which may differ by layer."""
    given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    ropes = [each for each in (given, *given.values()) if isinstance(each, dict)]
    return [rope for rope in ropes if rope.get("rope_type", rope.get("type")) == kind]
