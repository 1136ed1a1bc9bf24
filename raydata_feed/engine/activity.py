"""What a running job is doing, in words for whoever waits for it."""

from raydata_feed.engine.compiler import Program
from raydata_feed.engine.jobs import Job
from raydata_feed.engine.operations import Operation, RowChain, Selecting
from raydata_feed.engine.tasks import Assemble, Load, LoadShard, Probe, Transform
from raydata_feed.sources.protocol import Chunked, Indexed


def doing(job: Job, program: Program) -> str:
    for number in job.path:
        program = program.parts[number]
    task, source, text = job.task, program.recipe.source, str(job.task)
    operations: tuple[Operation, ...] = ()
    reads_files = isinstance(source, Indexed) and source.stored_files()
    names = [str(source)] if reads_files else []
    match task:
        case Load() if isinstance(source, Chunked):
            first = source.name_row(int(source.chunks.first_ids[task.chunks[0]]))
            text, operations = f"{text}, which start with {first}", program.load
        case Load() | LoadShard():
            names, operations = [str(source)], program.load
        case Probe():
            names, operations = [str(source)], program.operations
            text = "loading teachers and " * bool(program.consult_steps) + text
        case Transform():
            operations = program.stages[task.stage].operations
        case Assemble():
            operations = program.assemble
    for operation in operations:
        if isinstance(operation, RowChain):
            names += [step.label for _, step in operation.steps]
        elif not isinstance(operation, Selecting):
            names.append(operation.step.label)
    if isinstance(task, Assemble) and len(job.inputs) > task.source.num_inputs:
        names.append("collate")
    return f"{text} with {', '.join(dict.fromkeys(names))}" if names else text
