import subprocess
import sys

import pytest

from benchrunner.settings import values
from tests.support import BIN, Launched


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--threshold 0.99", "Write 99 or 0.99%"),
        ("--threshold 1", "ambiguous"),
        ("--threshold 101", "0 to 100"),
        ("--threshold nan", "0 to 100"),
        ("--lengths 4q", "'4q'"),
        ("--lengths 0", "whole number"),
        ("--lengths 128,000", "commas separate"),
        ("--depths 0,0.5,1", "percentages"),
        ("--depths 0 --depth-steps 3", "not both"),
        ("--samples 0", "--samples"),
        ("--start 5 --stop 5", "selects nothing"),
        ("--dtype float8", "float8"),
        ("--lenghts 4k", "--lengths"),
        ("--tp 2", "mpirun -n 2"),
        ("--presence-penalty nan", "finite"),
        ("--top-p 0.9", "--temperature"),
        ("--temperature 0.7", "cannot honour --temperature"),
        ("--engine nothing", "no engine 'nothing'"),
        ("--engine no.such:thing", "Cannot import"),
        ("--engine transformers --engine-arg chunk=3", "prefill_chunk"),
        ("--engine transformers --model ./nowhere", "not a folder"),
        ("--engine transformers --model .", "no config.json"),
        ("--tokenizer .", "--tokenizer"),
        ("--model=", "--model is empty"),
        ("--out /dev/null/run", "Cannot write"),
        ("paskey", "Did you mean passkey?"),
    ],
)
def test_bad_usage_gets_one_message_and_exit_2(scripted, flags, message):
    assert scripted(*flags.split()).refused(message)


def test_values_read_as_people_write_them():
    assert values.lengths("512, 4K,1.5k,1m,MAX", "") == (512, 4096, 1536, 1048576, "max")
    assert [values.threshold(text, "") for text in ("0.99%", "99", "0", "None")] == [0.99, 99, 0, "none"]
    assert values.pairs(["a=1", "b=True", "c=x=y", "d=[1]"], "") == {"a": 1, "b": True, "c": "x=y", "d": [1]}


def test_help_imports_neither_torch_nor_mpi():
    script = "import sys; from benchrunner.cli.main import main; main(['run', '--help']); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--lengths" in output
    assert not {"torch", "transformers", "mpi4py"} & set(output.split())


def test_a_closed_pipe_is_quiet_and_a_lost_script_is_an_error(tmp_path):
    def shell(line):
        return Launched(["bash", "-o", "pipefail", "-c", line, BIN / "benchrunner"], tmp_path).wait()

    closed = shell('"$0" run --help | true')
    assert (closed.code, closed.err) == (0, "")
    full = shell('"$0" slurm -- tasks > /dev/full')
    assert full.code == 3 and "No space left" in full.err and "Traceback" not in full.err
