from pathlib import Path
from typing import Annotated

import typer

from benchrunner import log
from benchrunner.cli import streams
from benchrunner.cli.flags import Action, with_flags
from benchrunner.cluster import slurm as scheduler
from benchrunner.errors import UsageError
from benchrunner.files import secrets
from benchrunner.files.atomic import replacing
from benchrunner.session import batch_job, memory
from benchrunner.session.session import Session
from benchrunner.settings.fields import Given, read
from benchrunner.settings.slurm import SlurmSettings


@with_flags(SlurmSettings)
def slurm(
    ctx: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: -- passkey --model NAME")],
    given: Given,
    script: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the script here, not to stdout.")] = None,
    submit: Annotated[bool, typer.Option("--submit", help="Submit it with sbatch.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Submit it, and exit with the verdict's code.")] = False,
) -> Action:
    """Write an sbatch script that stops before its wall time, requeues itself and resumes."""
    words = command[1:] if command[0] == "benchrunner" else command
    job: Action = ctx.obj(words)  # it is read now, since a typo should not wait in the queue
    stored, variables = secrets.moved_to_environment(words)
    asked = read(SlurmSettings, given)
    text = batch_job.script(asked, stored, job.starts, job.takes_tp)

    def execute(session: Session) -> int:
        from benchrunner.runs.dry_run import of_batch_job

        ranks, has_gpus = asked.nodes * asked.tasks_per_node, bool(asked.gpus_per_node)
        if job.starts and (cost := of_batch_job(job.starts, ranks, has_gpus, asked.gpu_memory)):
            log.warn("\n".join(memory.sentences(cost)))  # standard output may be the script
        if script:
            try:
                with replacing(script) as file:
                    file.write(text)
            except OSError as error:
                raise UsageError(f"Cannot write {script}: {error.strerror}.") from error
        if not (submit or wait):
            for name in variables:
                log.warn(f"The script holds no secret. Before sbatch, export {name} with the value that it stands for.")
            if script:
                log.say(f"Wrote {script}")
            else:
                streams.result(text.rstrip())
            return 0
        number, cluster = scheduler.submit(text, variables)
        log.say(f"Submitted batch job {number}; its log is slurm-{number}.out")
        return scheduler.wait(number, cluster, Path.cwd(), session.ranks.check) if wait else 0

    return Action(execute)
