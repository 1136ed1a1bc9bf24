"""A teacher that knows 2x + 1. See run_student.py."""

from teaching import teach

teach(
    "teacher 2",
    program=lambda inputs: {"y": 2 * inputs["x"] + 1},
    schema={"2x+1": "y", "result": "y"},
)
