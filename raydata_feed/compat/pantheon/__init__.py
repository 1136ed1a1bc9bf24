"""Pantheon: teachers that give knowledge to a student, through a port or a file."""

from raydata_feed.compat.pantheon._student import Student
from raydata_feed.compat.pantheon._teacher import Teacher

__all__ = ["Student", "Teacher"]
