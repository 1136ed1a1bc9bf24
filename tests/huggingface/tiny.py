"""Tiny random models, a tokenizer that needs no download, and feeds for them."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import raydata_feed as rf

WORDS = ["<pad>", "<end>", "<unknown>", "user", "assistant", *(f"w{n}" for n in range(27))]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {% if turn.role == 'assistant' %}{% generation %}"
    "{{ turn.content }} <end>{% endgeneration %}{% else %}{{ turn.content }} <end>{% endif %} "
    "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    )


def llama(**options):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **SIZES, num_attention_heads=2, initializer_range=0.3, **options
    )
    return transformers.LlamaForCausalLM(config)


def bert():
    torch.manual_seed(0)
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(
        **SIZES, num_attention_heads=2, initializer_range=0.3, **no_dropout
    )
    return transformers.BertForSequenceClassification(config)


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=32, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


class Regression(torch.nn.Module):
    """Its loss is a mean over rows. It notes the rows of each pass."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(3, 1))
        self.seen = []

    def forward(self, x, n, labels):
        self.seen += [n.tolist()] * self.training
        guess = self.layers(x)[:, 0]
        return {"loss": (guess - labels).square().mean(), "guess": guess}


def points(rows):
    x = np.random.default_rng(0).normal(size=(rows, 3))
    columns = {"x": x, "n": np.arange(rows), "label": x.sum(1), "unused": ["text"] * rows}
    return rf.from_arrays(columns)


def documents(rows, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(5, 32, rng.integers(2, 10)).tolist() for _ in range(rows)]


def chats(rows):
    texts = (" ".join(WORDS[n] for n in ids) for ids in documents(2 * rows))
    return [
        [{"role": role, "content": next(texts)} for role in ("user", "assistant")]
        for _ in range(rows)
    ]


def arguments(folder, kind=transformers.TrainingArguments, **options):
    """With plain SGD and no clipping, any wrong weight of a loss shows in the model's weights."""
    plain = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "use_cpu": True}
    quiet = {"disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    return kind(str(folder), **plain | quiet | {"bf16": False} | options)


def assert_same_weights(model, other, atol=1e-5):
    ours, theirs = (m if isinstance(m, dict) else m.state_dict() for m in (model, other))
    torch.testing.assert_close(ours, theirs, atol=atol, rtol=0)
