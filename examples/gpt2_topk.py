"""Cache DistilGPT2's likeliest next tokens for some text, and train a bigram model on them.

    python examples/gpt2_topk.py TEXTS.tsv --cache gpt2-cache

The file needs a column `text`. The first epoch fills the cache. Later epochs read it, and a second
run does not load the model at all.
"""

import argparse

import torch
from torch import nn

import raydata_feed as rf

MODEL, VOCABULARY = "distilbert/distilgpt2", 50257


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts")
    parser.add_argument("--cache", default="gpt2-cache")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--num-workers", type=int, default=1)
    args = parser.parse_args()

    teacher = rf.Teacher(
        rf.huggingface.causal_lm(MODEL, max_length=128),
        inputs=["text"],
        version=f"{MODEL}, 128 tokens",
        # 260 bytes a token, where all logits would take 201,028.
        outputs={"token_ids": None, "logits": rf.TopK(32)},
        budget=2048,
    )
    texts = rf.read_csv(args.texts, columns=["text"]).take(args.rows)
    feed = texts.shuffle(seed=0).distill(teacher, cache=args.cache).batch(16)

    torch.manual_seed(0)
    student = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY))
    optimizer = torch.optim.Adam(student.parameters(), lr=0.02)
    with feed.loader(args.num_workers, framework="torch") as loader:
        for epoch in range(args.epochs):
            losses = []
            for batch in loader:
                # Place t of each field is the teacher's output at token t, so nothing is shifted.
                loss = rf.losses.topk_kl_loss(student(batch["token_ids"].values), batch, "logits")
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            print(f"epoch {epoch}: KL {sum(losses) / len(losses):.2f} for each token")
        stats = loader.stats(show=False)
    print(
        f"{stats['scored_rows']} rows were scored, and {stats['cached_rows']} came from the cache"
    )


if __name__ == "__main__":
    main()
