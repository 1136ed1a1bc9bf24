"""A teacher that knows 2x - 1, and passes x on. See run_student.py."""

from teaching import teach

teach(
    "teacher 1",
    program=lambda inputs: {"y": 2 * inputs["x"] - 1},
    schema={"x": "x", "2x-1": "y", "result": "y"},
    use_fp16=True,
)
