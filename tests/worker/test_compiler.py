"""Which steps the compiler puts into which task."""

from raydata_feed.worker.compiler import compile_recipe
from tests.promises import numbers


def shape(feed):
    """Return how many steps each operation has, in the load, each phase and the assembly."""
    program = compile_recipe(feed._recipe)
    tasks = program.load, *(phase.operations for phase in program.phases), program.assemble
    return [[len(operation.steps) for operation in operations] for operations in tasks]


def test_steps_that_keep_every_row_run_only_on_the_rows_of_the_rank():
    assert shape(numbers(9).map(dict).map(dict).batch(2)) == [[], [2]]


def test_a_step_after_the_last_filter_is_fused_with_the_batches():
    assert shape(numbers(9).map(dict).filter(bool).map(dict).map(dict).batch(2)) == [[], [2], [2]]


def test_steps_before_the_cache_are_part_of_loading():
    assert shape(numbers(9).map(dict).filter(bool).cache().map(dict).batch(2)) == [[2], [1]]


def test_weights_need_a_phase_which_for_plain_arrays_copies_no_row():
    for feed, in_place in ((numbers(9), True), (numbers(9).map(dict), False)):
        (phase,) = compile_recipe(feed.batch(budget=9, weight="n")._recipe).phases
        assert phase.weighs_in_place is in_place
