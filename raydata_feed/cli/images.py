"""The flags with which `convert` decodes and shrinks images, and the steps that they add."""

import argparse
from importlib import metadata
from inspect import signature

import raydata_feed as rf
from raydata_feed.cli.inputs import READERS, options_of

_DECIDE_PIXELS = ("cykooz.resizer", "pillow", "simplejpeg")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("images").add_argument
    add("--max-side", type=int, metavar="N", help="store decoded pixels, at most N on each side")
    add("--image", action="append", metavar="FIELD", help="by default, the only binary field")
    add("--max-pixels", type=int, metavar="N", help="refuse an image that has more pixels")


def read(args: argparse.Namespace, kind: str) -> rf.Feed:
    """Return the feed of the input, with its images decoded if `--max-side` is given."""
    if args.max_side is None:
        if args.image or args.max_pixels is not None:
            raise rf.ArgumentError("--image and --max-pixels apply only with --max-side")
        return READERS[kind](args.paths, **options_of(args, kind))
    on_error = getattr(args, "on_error", "raise")
    reading = argparse.Namespace(**vars(args))
    if "on_error" not in signature(READERS[kind]).parameters:
        vars(reading).pop("on_error", None)
    feed = READERS[kind](args.paths, **options_of(reading, kind))
    limit = {} if args.max_pixels is None else {"max_pixels": args.max_pixels}
    for field in args.image or [_image_field(feed)]:
        decode = rf.image.decode(field, max_side=args.max_side, **limit)
        feed = feed.map(decode, on_error=on_error)  # type: ignore[arg-type]
    return feed


def version() -> str:
    """Return the `version=` that lets an interrupted job resume, if its libraries are the same."""
    return ", ".join(f"{name} {metadata.version(name)}" for name in _DECIDE_PIXELS)


def _image_field(feed: rf.Feed) -> str:
    found = [name for name, kind in feed.schema.items() if kind in (rf.binary(), rf.pixels())]
    if len(found) != 1:
        raise rf.ArgumentError(
            f"--max-side cannot tell which of the fields {found or list(feed.schema)} holds the "
            "images; name it with --image"
        )
    return found[0]
