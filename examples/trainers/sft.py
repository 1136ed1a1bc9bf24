"""Fine-tune a chat model with TRL's SFTTrainer, on packed chats whose prompts are masked.

    torchrun --nproc-per-node 2 examples/trainers/sft.py CHATS.jsonl OUTPUT --crash-at 40
    python examples/trainers/sft.py CHATS.jsonl OUTPUT

Each line of the file is {"messages": [{"role": "user", "content": "..."}, ...]}. The second command
goes on from the last checkpoint on one process, and ends with the weights of an unbroken run.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

import raydata_feed as rf


class Crash(TrainerCallback):
    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_step_end(self, args, state, control, **others) -> None:
        if state.global_step == self.step and state.is_world_process_zero:
            os.kill(os.getpid(), signal.SIGKILL)


def main(arguments: list[str] | None = None) -> SFTTrainer:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("chats")
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=512, help="the tokens in a packed row")
    parser.add_argument("--rows", type=int, default=8, help="the packed rows in an optimizer step")
    parser.add_argument("--rows-per-pass", type=int, default=2, help="on each process")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--readers", type=int, default=1, help="for each process")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--crash-at", type=int, help="the step at which rank 0 kills itself")
    args = parser.parse_args(arguments)

    passes, left = divmod(args.rows, args.rows_per_pass * int(os.environ.get("WORLD_SIZE", 1)))
    if left:
        parser.error("--rows must be a multiple of --rows-per-pass times the number of processes")
    has_gpu = torch.cuda.is_available()
    config = SFTConfig(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.rows_per_pass,
        gradient_accumulation_steps=passes,
        learning_rate=args.learning_rate,
        packing=True,
        max_length=args.length,
        assistant_only_loss=True,
        dataloader_num_workers=args.readers,
        save_steps=args.save_every,
        save_total_limit=2,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not has_gpu,
        bf16=has_gpu,
    )
    trainer = rf.huggingface.with_feeds(SFTTrainer)(
        args.model,
        config,
        train_dataset=rf.read_jsonl(args.chats).shuffle(seed=0),
        callbacks=[Crash(args.crash_at)],
    )
    trainer.train(resume_from_checkpoint=last_whole_checkpoint(args.output))
    trainer.save_model()
    trainer.end()
    return trainer


def last_whole_checkpoint(output: Path) -> str | None:
    """The trainer's state is written last, so a checkpoint that a kill cut short has none."""
    whole = [str(state.parent) for state in output.glob("checkpoint-*/trainer_state.json")]
    return max(whole, key=lambda folder: int(folder.rpartition("-")[2]), default=None)


if __name__ == "__main__":
    main()
