import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from benchrunner.cli.context import Job
from benchrunner.engines.protocol import Launch
from benchrunner.errors import UsageError
from benchrunner.files import secrets
from benchrunner.files.atomic import replacing
from benchrunner.reports import console


@dataclass
class Resources:
    nodes: Annotated[int, typer.Option(min=1)] = 1
    gpus_per_node: Annotated[int | None, typer.Option(min=0, help="Also the ranks on each node.")] = None
    ntasks_per_node: Annotated[int | None, typer.Option(min=1, help="Ranks on each node, without GPUs.")] = None
    cpus_per_task: Annotated[int | None, typer.Option(min=1)] = None
    time: Annotated[str, typer.Option(help="Wall time of one attempt.")] = "4:00:00"
    partition: str | None = None
    account: str | None = None
    job_name: str = "benchrunner"
    sbatch_arg: Annotated[
        list[str] | None, typer.Option(metavar="--NAME=VALUE", help="Any other sbatch option. Repeatable.")
    ] = None


@dataclass
class Running:
    container_image: Annotated[str | None, typer.Option(help="For Pyxis. It must have benchrunner installed.")] = None
    container_mounts: Annotated[str | None, typer.Option(help="Besides the current folder.")] = None
    mpi: Annotated[str | None, typer.Option(help="srun's plug-in. Default: pmi2 for MPICH, else pmix.")] = None
    warning: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Seconds before the wall time at which to stop. Default: 120.")
    ] = None
    max_requeues: Annotated[int, typer.Option(min=0, help="How often an interrupted job queues itself again.")] = 5


def slurm(
    ctx: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: -- passkey --model NAME")],
    resources: Resources,
    running: Running,
    script: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the script here, not to stdout.")] = None,
    submit: Annotated[bool, typer.Option("--submit", help="Submit it with sbatch.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Submit it, and exit with the verdict's code.")] = False,
) -> int:
    """Write an sbatch script that stops before its wall time, requeues itself and resumes."""
    from benchrunner.cluster import slurm as scheduler

    for option in filter(None, (*(resources.sbatch_arg or ()), running.container_image)):
        if secrets.scrub(option) != option:
            raise UsageError(f"{secrets.scrub(option)} would store a secret in the script. Export it instead.")
    words = command[1:] if command[0] == "benchrunner" else command
    stored, variables = secrets.moved_to_environment(words)
    text = _script(replace(ctx.obj, command=tuple(words)), stored, resources, running)
    if script:
        try:
            with replacing(script) as file:
                file.write(text)
        except OSError as error:
            raise UsageError(f"Cannot write {script}: {error.strerror}.") from error
    if not (submit or wait):
        for name in variables:
            console.warn(f"The script holds no secret. Before sbatch, export {name} with the value that it stands for.")
        console.say(f"Wrote {script}" if script else text.rstrip())
        return 0
    job = scheduler.submit(text, variables)
    console.say(f"Submitted batch job {job}; its log is slurm-{job}.out")
    return scheduler.wait(job, Path.cwd(), ctx.obj.crew.check) if wait else 0


def _script(job: Job, stored: list[str], resources: Resources, running: Running) -> str:
    from benchrunner.cli.app import rehearse
    from benchrunner.cluster import sbatch
    from benchrunner.runs import layouts

    tasks = resources.ntasks_per_node or resources.gpus_per_node or 1

    wrapper: list[str] = []
    flags: list[str] = []
    plugin = None

    intent = rehearse(job, job.command)  # a typo should not wait in the queue
    if intent:
        asked, ranks = intent.parallelism, resources.nodes * tasks
        launch = layouts.check_job(intent.engine, asked, ranks, resources.nodes)
        if intent.engine.name == "trtllm":
            plugin = "pmix"  # it is built against Open MPI
        if launch == Launch.LLM_API and ranks > 1:
            wrapper = ["trtllm-llmapi-launch"]
        elif launch == Launch.ONE_PROCESS:
            tasks = 1
            if not asked.tp and ranks > 1:  # one task cannot tell how many GPUs it was meant for
                if not (intent.run or intent.checks):
                    raise UsageError(
                        f"The {intent.engine.name} engine runs in one process, so it must be given its TP."
                    )
                flags = ["--tp", str(ranks // (asked.pp * asked.cp))]
    image, here = running.container_image, Path.cwd()
    srun = [f"--mpi={running.mpi or plugin or sbatch.default_mpi(bool(image))}"]
    if image:
        mounts = ",".join(filter(None, [f"{here}:{here}", running.container_mounts]))
        srun += [f"--container-image={image}", f"--container-mounts={mounts}", f"--container-workdir={here}"]
    elif running.container_mounts:
        raise UsageError("--container-mounts needs --container-image.")
    installed = Path(sys.executable).with_name("benchrunner")
    program = (
        ["benchrunner"] if image else [str(installed)] if installed.exists() else [sys.executable, "-m", "benchrunner"]
    )
    allocation = sbatch.Allocation(
        nodes=resources.nodes,
        tasks_per_node=tasks,
        gpus_per_node=resources.gpus_per_node,
        cpus_per_task=resources.cpus_per_task,
        time=resources.time,
        warning_s=running.warning,
        named={"job-name": resources.job_name, "partition": resources.partition, "account": resources.account},
        extra=resources.sbatch_arg or (),
    )
    return sbatch.script(allocation, srun, [*wrapper, *program, *stored, *flags], here, running.max_requeues)
