"""Uses a saved program as its receiver would."""

import pickle
import subprocess
import sys
from pathlib import Path

import vitrify

ROOT = Path(__file__).parents[3]

_USE = """
import pickle, sys
sys.modules.update(torch=None, transformers=None, tokenizers=None, diffusers=None)
import vitrify
expression, names = pickle.load(sys.stdin.buffer)
pickle.dump(eval(expression, names | {"program": vitrify.load(sys.argv[1])}), sys.stdout.buffer)
"""


def without_pytorch(path, expression, **names):
    """The value of an expression on `program`, in a process that can import only NumPy."""
    done = subprocess.run(
        [sys.executable, "-c", _USE, path],
        cwd=Path(vitrify.__file__).parents[1],
        input=pickle.dumps((expression, names)),
        stdout=subprocess.PIPE,
        check=True,
    )
    return pickle.loads(done.stdout)


def saved(program, folder):
    program.save(folder / "model.vitrify")
    return folder / "model.vitrify"


def vitrify_run(*arguments, status=0):
    command = [ROOT / "build/vitrify-run", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout
