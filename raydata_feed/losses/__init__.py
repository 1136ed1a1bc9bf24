"""These torch losses train a student model on a teacher's outputs.

Each is a divergence between the two models' distributions at a temperature, times the square of
that temperature, which keeps the gradients at the scale of a loss on hard labels. It is computed in
32 bits or more, whatever the type of the logits.

Each takes a batch and the name of an output, as in `topk_kl_loss(student_logits, batch, "logits")`,
and then leaves out all padding by itself. Each also takes the teacher's tensors instead. Given
`output_layer=`, each takes the student's hidden states in place of its logits, and works on a few
positions at a time, so that the whole logits never exist.

None makes the host wait for a GPU. So a CUDA device itself checks the values that lie on it, and
a fault in those is a device-side assertion in place of an error of this library.
"""

from raydata_feed.losses._public import (
    js_loss,
    kl_loss,
    next_token_logprobs,
    reverse_kl_loss,
    sampled_kl_loss,
    topk_kl_loss,
)

__all__ = [
    "js_loss",
    "kl_loss",
    "next_token_logprobs",
    "reverse_kl_loss",
    "sampled_kl_loss",
    "topk_kl_loss",
]
