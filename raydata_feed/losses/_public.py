"""The public functions. They import torch only when called, since the library works without it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

    from raydata_feed.columns.ragged import Ragged


def kl_loss(
    student_logits: Tensor | Ragged,
    teacher_logits: Mapping[str, Any] | Tensor,
    name: str | None = None,
    *,
    temperature: float = 1.0,
    mask: Tensor | Ragged | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    output_layer: Callable[..., Any] | None = None,
    teacher_output_layer: Callable[..., Any] | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """Return the distillation loss of a student against a teacher's full logits.

    The loss is KL(teacher || student) at the temperature, times the square of the temperature. It
    is computed at each position, which is a row or a token that has one set of logits. If a batch
    is given, its padding rows and padding tokens do not count.

    Args:
        student_logits: The student's logits with the classes on the last axis, or its last hidden
            states if `output_layer` is given. For a sequence field they are padded on the right,
            or are a `Ragged` or its `values`. If they are padded on the left, pass that `mask`.
        teacher_logits: A batch that holds the teacher's output as full logits, or else the
            teacher's logits as a tensor.
        name: The name of the output, if a batch is given.
        temperature: The number by which both models' logits are divided before the softmax.
        mask: True at the positions that count, in the shape of the student's logits without their
            last axis. The others may hold anything, even NaN.
        reduction: "mean" averages over the positions that count, and gives 0 if none does. "sum"
            adds them up, and "none" returns the loss of each position.
        output_layer: The student as a Hugging Face model, or the module or function that turns
            its hidden states into logits. The logits are then made a few positions at a time.
        teacher_output_layer: The same for the teacher, whose output is then its last hidden states.
            It gets no gradient.
        vocab_size: The number of classes that both models share; all later ones are left out. It
            is not needed if their output layers differ only in padding classes.

    Returns:
        A scalar tensor, or with `reduction="none"` a tensor that is 0 at the positions that do not
        count.

    Raises:
        ArgumentError: A tensor or the output's name is missing, an output layer cannot be used, or
            another argument has a wrong value.
        SchemaError: The batch lacks the output as full logits, the models have different
            vocabularies, or the student, the teacher and the mask differ in their positions.

    Example:
        >>> import torch
        >>> batch = {"logits": torch.tensor([[2.0, 0.0]])}
        >>> rf.losses.kl_loss(torch.zeros(1, 2), batch, "logits")
        tensor(0.3278)
    """
    from raydata_feed.losses._comparing import Call

    shared = student_logits, temperature, mask, reduction, output_layer, vocab_size
    call = Call("kl_loss", 0, *shared)
    return call.against_logits(teacher_logits, name, teacher_output_layer, takes_top_k=False)


def reverse_kl_loss(
    student_logits: Tensor | Ragged,
    teacher_logits: Mapping[str, Any] | Tensor,
    name: str | None = None,
    *,
    temperature: float | None = None,
    mask: Tensor | Ragged | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    output_layer: Callable[..., Any] | None = None,
    teacher_output_layer: Callable[..., Any] | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """Return KL(student || teacher), which is high where the student errs with confidence.

    It is taken at the temperature and multiplied by its square, at the same positions as `kl_loss`.
    If the batch has the output as a `TopK`, all classes outside the top k count as one, so the loss
    is never above that on full logits. Where the teacher's probability is 0, the least float32
    stands in for it, so that the loss is finite.

    Args:
        student_logits: The student's logits with the classes on the last axis, or its last hidden
            states if `output_layer` is given. For a sequence field they are padded on the right,
            or are a `Ragged` or its `values`. If they are padded on the left, pass that `mask`.
        teacher_logits: A batch that holds the teacher's output in full or as a `TopK`, or else the
            teacher's logits as a tensor.
        name: The name of the output, if a batch is given.
        temperature: The number by which both models' logits are divided before the softmax. It is
            that of a `TopK`, and otherwise 1 by default.
        mask: True at the positions that count, in the shape of the student's logits without their
            last axis. The others may hold anything, even NaN.
        reduction: "mean" averages over the positions that count, and gives 0 if none does. "sum"
            adds them up, and "none" returns the loss of each position.
        output_layer: The student as a Hugging Face model, or the module or function that turns
            its hidden states into logits. The logits are then made a few positions at a time.
        teacher_output_layer: The same for the teacher, whose output is then its last hidden states.
            It gets no gradient.
        vocab_size: The number of classes that both models share; all later ones are left out. It
            is not needed if their output layers differ only in padding classes.

    Returns:
        A scalar tensor, or with `reduction="none"` a tensor that is 0 at the positions that do not
        count.

    Raises:
        ArgumentError: A tensor or the output's name is missing, an output layer cannot be used, or
            another argument has a wrong value.
        SchemaError: The batch lacks the output in either form, the models have different
            vocabularies, or the student, the teacher and the mask differ in their positions.

    Example:
        >>> import torch
        >>> batch = {"logits": torch.tensor([[2.0, 0.0]])}
        >>> rf.losses.reverse_kl_loss(torch.zeros(1, 2), batch, "logits")
        tensor(0.4338)
    """
    from raydata_feed.losses._comparing import Call

    shared = student_logits, temperature, mask, reduction, output_layer, vocab_size
    call = Call("reverse_kl_loss", 1, *shared)
    return call.against_logits(teacher_logits, name, teacher_output_layer, takes_top_k=True)


def js_loss(
    student_logits: Tensor | Ragged,
    teacher_logits: Mapping[str, Any] | Tensor,
    name: str | None = None,
    *,
    beta: float = 0.5,
    temperature: float | None = None,
    mask: Tensor | Ragged | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    output_layer: Callable[..., Any] | None = None,
    teacher_output_layer: Callable[..., Any] | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """Return the generalised Jensen-Shannon divergence, as GKD and TRL define it.

    With the mixture m = beta * teacher + (1 - beta) * student, it is beta * KL(teacher || m) +
    (1 - beta) * KL(student || m). It is taken at the temperature and, unlike TRL's, multiplied by
    its square, at the same positions as `kl_loss`. If the batch has the output as a `TopK`, all
    classes outside the top k count as one.

    Args:
        student_logits: The student's logits with the classes on the last axis, or its last hidden
            states if `output_layer` is given. For a sequence field they are padded on the right,
            or are a `Ragged` or its `values`. If they are padded on the left, pass that `mask`.
        teacher_logits: A batch that holds the teacher's output in full or as a `TopK`, or else the
            teacher's logits as a tensor.
        name: The name of the output, if a batch is given.
        beta: The teacher's share of the mixture. Near 0 and 1 the divergence shrinks to nothing,
            but as in TRL, 0 itself gives `kl_loss` and 1 gives `reverse_kl_loss`.
        temperature: The number by which both models' logits are divided before the softmax. It is
            that of a `TopK`, and otherwise 1 by default.
        mask: True at the positions that count, in the shape of the student's logits without their
            last axis. The others may hold anything, even NaN.
        reduction: "mean" averages over the positions that count, and gives 0 if none does. "sum"
            adds them up, and "none" returns the loss of each position.
        output_layer: The student as a Hugging Face model, or the module or function that turns
            its hidden states into logits. The logits are then made a few positions at a time.
        teacher_output_layer: The same for the teacher, whose output is then its last hidden states.
            It gets no gradient.
        vocab_size: The number of classes that both models share; all later ones are left out. It
            is not needed if their output layers differ only in padding classes.

    Returns:
        A scalar tensor, or with `reduction="none"` a tensor that is 0 at the positions that do not
        count.

    Raises:
        ArgumentError: A tensor or the output's name is missing, an output layer cannot be used, or
            another argument has a wrong value.
        SchemaError: The batch lacks the output in either form, the models have different
            vocabularies, or the student, the teacher and the mask differ in their positions.

    Example:
        >>> import torch
        >>> batch = {"logits": torch.tensor([[2.0, 0.0]])}
        >>> rf.losses.js_loss(torch.zeros(1, 2), batch, "logits")
        tensor(0.0895)
    """
    from raydata_feed.losses._comparing import Call

    shared = student_logits, temperature, mask, reduction, output_layer, vocab_size
    call = Call("js_loss", beta, *shared)
    return call.against_logits(teacher_logits, name, teacher_output_layer, takes_top_k=True)


def topk_kl_loss(
    student_logits: Tensor | Ragged,
    ids: Mapping[str, Any] | Tensor,
    logprobs: str | Tensor | None = None,
    tail: Tensor | None = None,
    *,
    temperature: float | None = None,
    mask: Tensor | Ragged | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    output_layer: Callable[..., Any] | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """Return the distillation loss of a student against a teacher's output in `rf.TopK` form.

    The loss is KL(teacher || student) at the temperature, times the square of the temperature, with
    all classes outside the top k counted as one. So it is never above `kl_loss`, and equals it if
    at most one class is outside. It is computed at each position, which is a row or a token that
    has one set of logits. If a batch is given, its padding rows and padding tokens do not count.

    Args:
        student_logits: The student's logits with the classes on the last axis, or its last hidden
            states if `output_layer` is given. For a sequence field they are padded on the right,
            or are a `Ragged` or its `values`. If they are padded on the left, pass that `mask`.
        ids: A batch that holds the teacher's output, or else the tensor of the k classes.
        logprobs: The name of the output if a batch is given, or else the tensor of the k classes'
            log probabilities.
        tail: The tensor of the log of the remaining probability, if tensors are given.
        temperature: The temperature of the `TopK`. A batch tells it, and for tensors it is 1 by
            default.
        mask: True at the positions that count, in the shape of the student's logits without their
            last axis. The others may hold anything, even NaN.
        reduction: "mean" averages over the positions that count, and gives 0 if none does. "sum"
            adds them up, and "none" returns the loss of each position.
        output_layer: The student as a Hugging Face model, or the module or function that turns
            its hidden states into logits. The logits are then made a few positions at a time.
        vocab_size: The number of classes that both models share; all later ones are left out. It
            is not needed if their output layers differ only in padding classes.

    Returns:
        A scalar tensor, or with `reduction="none"` a tensor that is 0 at the positions that do not
        count.

    Raises:
        ArgumentError: A tensor or the output's name is missing, an output layer cannot be used, or
            another argument has a wrong value.
        SchemaError: The batch lacks the output or its temperature, the models have different
            vocabularies, or the student, the teacher and the mask differ in their positions.

    Example:
        >>> import torch
        >>> def load():
        ...     return lambda batch: {"logits": batch["x"]}
        >>> teacher = rf.Teacher(load, ["x"], version=1, outputs={"logits": rf.TopK(1)})
        >>> feed = rf.from_arrays({"x": np.array([[2.0, 0.0]])}).distill(teacher).batch(1)
        >>> for batch in feed.loader(num_workers=0, framework="torch"):
        ...     print(rf.losses.topk_kl_loss(torch.zeros(1, 2), batch, "logits"))
        tensor(0.3278)
    """
    from raydata_feed.losses._comparing import Call

    shared = student_logits, temperature, mask, reduction, output_layer, vocab_size
    call = Call("topk_kl_loss", 0, *shared)
    return call.against_top_k(ids, logprobs, tail)


def sampled_kl_loss(
    student_logits: Tensor | Ragged,
    ids: Mapping[str, Any] | Tensor,
    counts: str | Tensor | None = None,
    *,
    temperature: float | None = None,
    mask: Tensor | Ragged | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    output_layer: Callable[..., Any] | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """Return the distillation loss of a student against a teacher's output in `rf.Sampled` form.

    The loss is KL(draws || student), where each class has its share of the draws, at the
    temperature and times its square. Over the draws, its mean gradient is that of `kl_loss`.

    Its value estimates `kl_loss` plus a constant that does not depend on the student: the teacher's
    entropy less the mean entropy of the draws, times the square of the temperature. So it stays
    above 0 even for a perfect student, by less the more draws there are.

    Args:
        student_logits: The student's logits with the classes on the last axis, or its last hidden
            states if `output_layer` is given. For a sequence field they are padded on the right,
            or are a `Ragged` or its `values`. If they are padded on the left, pass that `mask`.
        ids: A batch that holds the teacher's output, or else the tensor of the distinct classes
            that were drawn.
        counts: The name of the output if a batch is given, or else the tensor of how often each of
            those classes was drawn. A position with no draw does not count.
        temperature: The temperature of the `Sampled`. A batch tells it, and for tensors it is 1 by
            default.
        mask: True at the positions that count, in the shape of the student's logits without their
            last axis. The others may hold anything, even NaN.
        reduction: "mean" averages over the positions that count, and gives 0 if none does. "sum"
            adds them up, and "none" returns the loss of each position.
        output_layer: The student as a Hugging Face model, or the module or function that turns
            its hidden states into logits. The logits are then made a few positions at a time.
        vocab_size: The number of classes that both models share; all later ones are left out. It
            is not needed if their output layers differ only in padding classes.

    Returns:
        A scalar tensor, or with `reduction="none"` a tensor that is 0 at the positions that do not
        count.

    Raises:
        ArgumentError: A tensor or the output's name is missing, an output layer cannot be used, or
            another argument has a wrong value.
        SchemaError: The batch lacks the output or its temperature, the models have different
            vocabularies, or the student, the teacher and the mask differ in their positions.

    Example:
        >>> import torch
        >>> ids, counts = torch.tensor([[0, 1, 0, 0]]), torch.tensor([[3, 1, 0, 0]])
        >>> rf.losses.sampled_kl_loss(torch.zeros(1, 2), ids, counts)
        tensor(0.1308)
    """
    from raydata_feed.losses._comparing import Call

    shared = student_logits, temperature, mask, reduction, output_layer, vocab_size
    call = Call("sampled_kl_loss", 0, *shared)
    return call.against_draws(ids, counts)


def next_token_logprobs(
    student_logits: Tensor | Ragged,
    ids: Mapping[str, Any] | Tensor | Ragged,
    name: str | None = None,
    *,
    mask: Tensor | Ragged | None = None,
    segment_ids: Tensor | None = None,
    output_layer: Callable[..., Any] | None = None,
) -> Tensor | Ragged:
    """Return the log probability that a student gives to each token that really follows.

    This is the student's twin of `rf.NextToken`. Position t has log p(token t + 1 | tokens up to
    t), and the last token of each row or segment has 0, as padding has. So minus the sum is the
    loss on labels, and a row's sum is the log probability of its sequence.

    Args:
        student_logits: The student's logits with the classes on the last axis, or its last hidden
            states if `output_layer` is given. For a sequence field they are padded on the right,
            or are a `Ragged` or its `values`. If they are padded on the left, pass that `mask`.
        ids: The token ids that the student was given, not shifted, as a padded tensor or a
            `Ragged`. Or else a batch, which also tells its padding and its segments.
        name: The name of the field of token ids, if a batch is given.
        mask: True at the positions that count. If `ids` is a padded tensor and there are no
            `segment_ids`, it also tells where each row ends, so it must be the attention mask.
        segment_ids: The number of each token's segment in packed rows, and 0 on padding.
        output_layer: The student as a Hugging Face model, or the module or function that turns
            its hidden states into logits. The logits are then made a few positions at a time.

    Returns:
        The log probabilities in the layout of `student_logits` without its last axis. They are a
        `Ragged` if that is one.

    Raises:
        ArgumentError: The ids are not integers, `name` is missing after a batch or given without
            one, or the output layer cannot be used.
        SchemaError: The student and the ids differ in their positions, or an id is none of the
            student's classes.

    Example:
        >>> import torch
        >>> rf.losses.next_token_logprobs(torch.zeros(1, 3, 2), torch.tensor([[0, 1, 1]]))
        tensor([[-0.6931, -0.6931,  0.0000]])
    """
    from raydata_feed.losses._next_token import of_next_tokens

    return of_next_tokens(student_logits, ids, name, mask, segment_ids, output_layer)
