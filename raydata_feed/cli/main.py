"""The command's entry point: its parser, its simpler subcommands and its exit codes."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import raydata_feed as rf
from raydata_feed.cli import images, inputs, teaching
from raydata_feed.cli.inspecting import inspect, size_text
from raydata_feed.cli.spelling import printable, with_flags
from raydata_feed.storage.clutter import CLUTTER
from raydata_feed.storage.listing import list_files, resolve

BAD_DATA, BAD_USE = 1, 2
_PROGRAM = "raydata-feed"
_NOT_WRITTEN = (".csv", ".tsv", ".json", ".jsonl", ".tar", ".gz", ".rec")
_SMALL_INPUT, _SMALL_IMAGE_INPUT = 256 * 2**20, 128 * 2**20
"""An input below this size is converted in less time than Ray takes to start."""


def convert(args: argparse.Namespace) -> int:
    _check_output(args)
    kind, files = inputs.find_input(args)
    feed = images.read(args, kind)
    feed = feed if args.shuffle is None else feed.shuffle(args.shuffle, full=True)
    small = _SMALL_INPUT if args.max_side is None else _SMALL_IMAGE_INPUT
    is_small = sum(file.size for file in files) < small
    workers = 0 if args.num_workers is None and is_small else args.num_workers
    options = {"num_workers": workers, "overwrite": args.overwrite}
    path, mark, query = (
        args.output.partition("?") if "://" in args.output else (args.output, "", "")
    )
    is_file = path.lower().endswith(".parquet")
    if (args.to or ("parquet" if is_file else "recordio")) == "recordio":
        if args.max_side is not None:
            options["version"] = images.version()
        written = feed.write_recordio(
            args.output, rows_per_shard=args.rows_per_shard, compressor=args.compressor, **options
        )
    elif args.rows_per_shard is not None or args.compressor:
        raise rf.ArgumentError("--rows-per-shard and --compressor do not apply to Parquet output")
    else:
        file = path if is_file else f"{path.rstrip('/')}/data.parquet"
        written = feed.write_parquet(file + mark + query, **options)
    kept = f", {written.kept_shards:,} of them kept from an earlier run" * bool(written.kept_shards)
    skipped = f"; skipped {written.skipped_rows:,} broken record(s)" * bool(written.skipped_rows)
    print(f"wrote {_totals(written)}{kept}{skipped}")
    return 0


def _check_output(args: argparse.Namespace) -> None:
    output = resolve(args.output, None)[1]
    if not args.to and output.lower().endswith(_NOT_WRITTEN):
        raise rf.ArgumentError(
            f"OUTPUT is a folder of shards or a .parquet file, so not {output}; for a folder of "
            "that name pass --to recordio"
        )
    for path in args.paths:
        if output.startswith(resolve(path, None)[1] + "/"):
            raise rf.ArgumentError(f"{output} lies inside the input, and would become part of it")


def verify(args: argparse.Namespace) -> int:
    files = list_files(args.paths, skip=CLUTTER)
    if not {inputs.kind_by_name(file) for file in files} & {None, "recordio"}:
        raise rf.ArgumentError(f"verify checks RecordIO, and {files[0].path} is another format")
    found = rf.verify_recordio(args.paths)
    for problem in found.problems:
        _complain(problem)
    if found.unchecked_files:
        _complain(
            f"{found.unchecked_files:,} MXNet file(s) have no checksum, so only their structure "
            f"was checked; {_PROGRAM} index adds checksums"
        )
    sound = f"{found.files:,} file(s) are sound, with {size_text(found.nbytes)}"
    print(
        f"DAMAGED: {len(found.problems):,} file(s); {sound}" if found.problems else f"ok: {sound}"
    )
    return BAD_DATA if found.problems else 0


def index(args: argparse.Namespace) -> int:
    options = inputs.options_of(args, "recordio")
    print(f"indexed {_totals(rf.index_recordio(args.paths, overwrite=args.overwrite, **options))}")
    return 0


def _totals(written: rf.Written) -> str:
    files = f"{len(written.shards):,} file(s)"
    return f"{written.num_rows:,} rows, {size_text(written.nbytes)}, in {files}"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_USE, printable(f"{self.prog}: {message} (see {self.prog} --help)") + "\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=_PROGRAM, description="Convert and check training data, and serve teachers."
    )
    parser.add_argument("--version", action="version", version=rf.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, path: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(run.__name__, help=summary, description=summary)
        added.add_argument("paths", nargs="+", metavar=path, help="a file, folder, pattern or URL")
        added.set_defaults(run=run)
        return added

    converting = command(convert, "INPUT", "write any input as RecordIO shards, or as Parquet")
    converting.add_argument("output", metavar="OUTPUT", help="a folder, or a .parquet file")
    add = converting.add_argument_group("writing").add_argument
    add("--to", choices=("recordio", "parquet"), help="by default, from OUTPUT's name")
    add("--shuffle", type=int, metavar="SEED", help="store the rows in a uniformly random order")
    add("--num-workers", "--workers", type=int, metavar="N", help="Ray actors; 0 uses no Ray")
    add("--rows-per-shard", type=int, metavar="N", help="by default, about 32 MiB of rows")
    add("--compressor", choices=("snappy", "none"), help="by default snappy, but not for pixels")
    add("--overwrite", action="store_true", help="replace the data set that OUTPUT holds")
    images.add_flags(converting)
    inputs.add_input_flags(converting)

    inspecting = command(inspect, "PATH", "show the schema, rows, sizes and first rows")
    inspecting.add_argument("--json", action="store_true", help="print one JSON object")
    inspecting.add_argument("--rows", type=_count, default=3, metavar="N", help="rows to show")
    inputs.add_input_flags(inspecting)

    command(verify, "PATH", "check every checksum of RecordIO files; exit with 1 on damage")

    indexing = command(index, "PATH", "write a manifest beside Paddle's or MXNet's files")
    indexing.add_argument("--overwrite", action="store_true", help="replace an earlier index")
    inputs.add_record_flags(indexing)

    summary = "answer Propeller's clients with a model, until it is interrupted"
    teaching.add_flags(commands.add_parser("teach", help=summary, description=summary))
    return parser


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _complain(message: object, *where: object, **more: object) -> None:
    print(printable(f"{_PROGRAM}: {with_flags(str(message))}"), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or else the process's, and return its exit code."""
    args = _parser().parse_args(arguments)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _complain
            status: int = args.run(args)
        sys.stdout.flush()
    except rf.FeedError as error:
        _complain(error)
        return BAD_DATA if isinstance(error, rf.DataError) else BAD_USE
    except KeyboardInterrupt:
        _complain("interrupted")
        return 130
    except BrokenPipeError:
        # Python flushes once more as it exits, and would report the closed pipe then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
