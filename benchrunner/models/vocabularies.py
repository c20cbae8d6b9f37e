"""Loading a folder's tokenizer as one of transformers' own, whichever files it is kept in."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchrunner.errors import UsageError

TEKKEN, SENTENCEPIECE, CONVERTED = "tekken.json", "tokenizer.model", "tokenizer.json"


def load(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if (folder / TEKKEN).is_file() and not (folder / CONVERTED).is_file():
        return _from_tekken(folder / TEKKEN)
    backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    # Where mistral-common is installed, transformers prefers a wrapper of it that cannot read a rendered chat.
    if type(backend).__module__.endswith("mistral_common"):
        return PreTrainedTokenizerFast.from_pretrained(folder)
    return backend


def missing_library(folder: Path) -> str | None:
    """What to install, if that may be why the folder's tokenizer did not load."""
    if (folder / CONVERTED).is_file():
        return None
    if (folder / TEKKEN).is_file() and not find_spec("mistral_common"):
        return f"Its {TEKKEN} needs `pip install mistral-common`."
    has_protobuf = find_spec("google") and find_spec("google.protobuf")
    if (folder / SENTENCEPIECE).is_file() and not (find_spec("sentencepiece") and has_protobuf):
        return f"Its {SENTENCEPIECE} needs `pip install sentencepiece protobuf`."
    return None


def _from_tekken(file: Path) -> Any:
    try:
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer
    except ImportError:
        raise UsageError(
            f"{file} needs a newer transformers. Upgrade it, or name a folder that has a {CONVERTED} with --tokenizer."
        ) from None
    backend = convert_tekken_tokenizer(str(file))
    if not backend.chat_template:  # the file has none, and raw text would pass for a chat prompt
        raise UsageError(f"The chat template of {file} comes from mistral-common. Run `pip install -U mistral-common`.")
    backend.add_bos_token = True  # as the format's own library does
    return backend
