"""srun's options for a Pyxis container, which sees only the folders that are mounted in it."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchrunner import log
from benchrunner.errors import UsageError

# Mounting these from the host would hide the image's own programs and libraries.
SYSTEM_FOLDERS = frozenset(map(Path, ("/", "/bin", "/etc", "/lib", "/opt", "/usr", "/usr/local", "/var")))


def options(image: str, given: str | None, inputs: Iterable[Path], outputs: Iterable[Path]) -> list[str]:
    """srun's options to run in `image`, with mounts for the inputs and outputs beside those `given` by the user."""
    # Pyxis takes a value for a file only if it starts with . or /, and pulls any other from a registry.
    file = Path(image).expanduser()
    if image.endswith(".sqsh") or file.is_file():
        image = str(file.absolute())
        if not file.exists():
            log.warn(f"warning: --container-image {image} does not exist on this host.")
    here, hub_cache = Path.cwd(), Path(os.environ.get("HF_HUB_CACHE") or hub_home())
    needed = {mount for path in (*inputs, hub_home(), hub_cache) if path.exists() for mount in _for_input(path)}
    needed |= {mount for path in outputs if not is_mounted(path, given) for mount in _for_output(path)}
    needed = {path for path in needed if not is_mounted(path, given)}
    outermost = sorted(path for path in needed - {here} if not {here, *needed} & set(path.parents))
    if odd := next((path for path in (here, *outermost) if {",", ":"} & set(str(path))), None):
        raise UsageError(f"{odd} cannot be mounted in a container, since its name has a comma or a colon.")
    mounts = ",".join(filter(None, [*(f"{path}:{path}" for path in (here, *outermost)), given]))
    return [f"--container-image={image}", f"--container-mounts={mounts}", f"--container-workdir={here}"]


def is_mounted(path: Path, given: str | None) -> bool:
    """Whether the user's own mounts, each SOURCE[:TARGET[:FLAGS]], supply `path`."""
    mounts = [mount.split(":") for mount in given.split(",")] if given else []
    targets = [parts[1] if len(parts) > 1 else parts[0] for parts in mounts]
    return any(path.is_relative_to(target) for target in targets)


def hub_home() -> Path:
    """The folder of the hub's cache and token. It must be mounted, as a container lacks the user's home folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HF_HOME") or cache / "huggingface").absolute()


def _for_input(path: Path) -> Iterator[Path]:
    """The mounts for an input: its folder, and those that its links lead to, as in a snapshot of the hub's cache."""
    links = [child for child in path.iterdir() if child.is_symlink() and child.exists()] if path.is_dir() else []
    for form in (path, path.resolve(), *(link.resolve() for link in links)):
        if form not in SYSTEM_FOLDERS:
            yield form if form.is_dir() or form.parent in SYSTEM_FOLDERS else form.parent


def _for_output(path: Path) -> Iterator[Path]:
    """The mounts for an output: the nearest folder above it that exists."""
    folder = next(folder for folder in (path, *path.parents) if folder.is_dir())
    if folder in SYSTEM_FOLDERS:
        log.warn(f"warning: {path} is in no mounted folder, so it would vanish with the container. Make it first.")
    else:
        yield from (folder, folder.resolve())
