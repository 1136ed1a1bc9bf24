"""The peak memory and the time of each loss, on whole logits and with `output_layer=`.

A measure is one forward and backward pass from hidden states of width 896 to the gradients of
those and of the output layer, at 4,096 tokens and 128,000 classes. The forms take turns, each in a
fresh process. Memory is the peak above what the hidden states, the weights and the targets take.
"""

import json
import resource
import statistics
import sys
import time

import psutil
from measuring import IS_SMALL, in_fresh_process, parser_of, print_table

TOKENS, CLASSES, WIDTH, KEPT = (64, 512, 16, 4) if IS_SMALL else (4096, 128_000, 896, 50)
LOSSES = {
    "kl_loss": "logits",
    "reverse_kl_loss": "logits",
    "js_loss": "logits",
    "topk_kl_loss": "top",
    "sampled_kl_loss": "draws",
    "next_token_logprobs": "ids",
}
FORMS = "plain", "pieces"


def targets_of(kind: str, tokens: int, dtype) -> tuple:
    """Return a teacher's output. Its rows repeat, which changes no loss's work."""
    import torch

    logits = 3 * torch.randn(16, CLASSES)
    top, ids = logits.log_softmax(-1).topk(KEPT)
    rows = {
        "logits": [logits.to(dtype)],
        "top": [ids, top, (-top.exp().sum(-1)).log1p()],
        "draws": [ids, torch.ones_like(ids)],
        "ids": [ids[:, 0]],
    }
    return tuple(each[torch.arange(tokens) % 16] for each in rows[kind])


def measure(name: str, form: str, device: str, dtype: str, tokens: str) -> dict:
    import torch

    import raydata_feed as rf

    torch.manual_seed(0)
    options = {"device": device, "dtype": getattr(torch, dtype)}
    with torch.device(device):
        layer = torch.nn.Linear(WIDTH, CLASSES, bias=False, **options)
        hidden = torch.randn(int(tokens), WIDTH, **options, requires_grad=True)
        targets = targets_of(LOSSES[name], int(tokens), options["dtype"])

    def step(rows: int) -> float:
        student, own = hidden[:rows], (each[:rows] for each in targets)
        if form == "plain":
            loss = getattr(rf.losses, name)(layer(student), *own).mean()
        else:
            loss = getattr(rf.losses, name)(student, *own, output_layer=layer).mean()
        loss.backward()
        return loss.item()

    is_cuda = device != "cpu"
    step(len(hidden) if is_cuda else 8)  # This loads the code and starts the threads.
    layer.zero_grad()
    hidden.grad = None
    if is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device) if is_cuda else psutil.Process().memory_info().rss
    began = time.perf_counter()
    loss = step(len(hidden))
    seconds = time.perf_counter() - began
    if is_cuda:
        peak = torch.cuda.max_memory_allocated(device)
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    sizes = [each.grad[:64].float().norm().item() for each in (hidden, layer.weight)]
    return {"seconds": seconds, "bytes": max(peak - before, 1), "results": [loss, *sizes]}


def row_of(name: str, options) -> list[str]:
    settings = options.device, options.dtype, options.tokens
    runs = [
        [in_fresh_process(__file__, name, form, *settings) for form in FORMS]
        for _ in range(options.rounds)
    ]
    tolerance = 1e-3 if options.dtype == "float32" else 3e-2
    for ours, theirs in zip(*(run["results"] for run in runs[0]), strict=True):
        assert abs(ours - theirs) <= tolerance * abs(theirs), f"the forms of {name} disagree"
    row = [f"`{name}`"]
    for key, unit in (("bytes", 1e9), ("seconds", 1)):
        plain, pieces = (
            statistics.median(run[key] / unit for run in own) for own in zip(*runs, strict=True)
        )
        row += [f"{plain:.3g}", f"{pieces:.3g}", f"{pieces / plain:.2f}"]
    return row


def main() -> None:
    parser = parser_of(__doc__, rounds=1)
    parser.add_argument("--device", default="cpu", help="such as cuda")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--tokens", type=int, default=TOKENS)
    parser.add_argument("--losses", nargs="+", default=list(LOSSES), choices=list(LOSSES))
    options = parser.parse_args()
    heads = ["Loss", "GB on logits", "GB in pieces", "Ratio"]
    heads += ["Seconds on logits", "Seconds in pieces", "Ratio"]
    print_table(heads, (row_of(name, options) for name in options.losses))


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[2:]))) if sys.argv[1:2] == ["--child"] else main()
