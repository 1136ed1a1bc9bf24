"""Distil a language model under Hugging Face's Trainer, from sampled targets on packed rows.

    torchrun --nproc-per-node 2 examples/trainers/distill.py TEXTS.jsonl OUTPUT

Each line of the file is {"text": "..."}. The two models must have one vocabulary. The loss is the
mean over the tokens of an optimizer step, however that is divided into passes and processes.
"""

import argparse
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import raydata_feed as rf


class Distiller(rf.huggingface.with_feeds(Trainer)):
    loss_is_scaled_for_ga = True  # The loss is divided by the tokens of the whole step.

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        own = {name: value for name, value in inputs.items() if not name.startswith("logits_")}
        # Trainer counts the tokens that have a label, and position t predicts label t + 1.
        counted = torch.nn.functional.pad(own.pop("labels")[:, 1:] != -100, (0, 1))
        outputs = model(**own)
        loss = rf.losses.sampled_kl_loss(
            outputs.logits, inputs, "logits", mask=counted, reduction="sum"
        )
        # The count is of all processes, and DDP divides the gradients by their number.
        processes = self.args.world_size if self.args.average_tokens_across_devices else 1
        loss = loss * processes / num_items_in_batch
        return (loss, outputs) if return_outputs else loss


def tokenized(row: dict, tokenizer) -> dict:
    return {"input_ids": [*tokenizer(row["text"]).input_ids, tokenizer.eos_token_id]}


def main(arguments: list[str] | None = None) -> Trainer:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts")
    parser.add_argument("output")
    parser.add_argument("--cache", default="trainer-cache")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=512, help="the tokens in a packed row")
    parser.add_argument("--rows-per-pass", type=int, default=2, help="on each process")
    parser.add_argument("--passes", type=int, default=4, help="in an optimizer step")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    args = parser.parse_args(arguments)

    teacher = rf.Teacher(
        rf.huggingface.causal_lm(args.teacher),
        inputs=["input_ids"],
        version=1,
        outputs={"logits": rf.Sampled(50)},
    )
    tokenizer = AutoTokenizer.from_pretrained(args.student)
    documents = rf.read_jsonl(args.texts).shuffle().map(partial(tokenized, tokenizer=tokenizer))
    feed = documents.pack("input_ids", args.length).distill(teacher, cache=args.cache)

    config = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.rows_per_pass,
        gradient_accumulation_steps=args.passes,
        learning_rate=args.learning_rate,
        logging_steps=1,
    )
    student = AutoModelForCausalLM.from_pretrained(args.student, dtype="float32")
    trainer = Distiller(student, config, train_dataset=feed)
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
