"""An object that lives in a process of its own, which runs only while it is being called.

Thread pools spin for a while after their work ends, and not every one can be told not to. A
stopped process cannot spin. It also keeps one object's crash, caches and memory from the others.

The process runs this file alone and does not import Vitrify, which would count in a peer's memory.
"""

import contextlib
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

_START = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"


class WorkerError(Exception):
    """The worker raised an exception, died or hung. The message is one line."""


class WorkerHung(WorkerError):
    """It has been ended."""


class WorkerDied(WorkerError):
    def __init__(self, status: int) -> None:
        names = {-number: number.name for number in signal.Signals}
        super().__init__(f"died with {names.get(status, f'exit status {status}')}")
        self.was_killed = status == -signal.SIGKILL


class Worker:
    def __init__(self, log: Path, environment: Mapping[str, str], timeout: float | None) -> None:
        """The process appends all that it prints to `log`. `timeout` bounds each call."""
        self.timeout = timeout
        self._connection, theirs = Pipe()
        with theirs, log.open("a") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, __file__, str(theirs.fileno())],
                env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def create(self, factory: Callable[..., object], *args: object) -> None:
        """Makes `factory(*args)` the object that the worker holds."""
        self._request(factory, args)

    def call(self, method: str, *args: object) -> Any:
        """Calls a method of that object. Every thread of the worker has stopped on return."""
        return self._request(method, args)

    def close(self) -> None:
        if self._process.returncode is None:
            self._signal(signal.SIGKILL)
            self._process.kill()  # It may not have made its group yet.
            self._process.wait()
        self._connection.close()

    def _request(self, target: str | Callable[..., object], args: tuple[object, ...]) -> Any:
        self._signal(signal.SIGCONT)
        try:
            self._connection.send((target, args))
            if not self._connection.poll(self.timeout):
                self.close()
                raise WorkerHung(f"no answer in {self.timeout:g} s")
            result = self._connection.recv()
        except (EOFError, OSError):
            self._signal(signal.SIGKILL)
            raise WorkerDied(self._process.wait()) from None
        self._signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if isinstance(result, str):
            raise WorkerError(result)
        return result[0]

    def _signal(self, number: signal.Signals) -> None:
        """Signals the worker and its children, such as a compiler's pool."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)


def _first_cause(error: BaseException) -> str:
    """Exporters and Dynamo wrap the error that explains a failure in ones that do not."""
    while cause := error.__cause__ or getattr(error, "inner_exception", None):
        error = cause
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _serve(connection: Connection) -> None:
    """Answers each request with `[value]`, or with a string that says what went wrong."""
    # Should the parent die, the kernel hangs up on a group of its own that has a stopped member.
    os.setpgid(0, 0)
    held = None
    while True:
        try:
            target, args = connection.recv()
        except EOFError:
            return
        try:
            if isinstance(target, str):
                connection.send([getattr(held, target)(*args)])
            else:
                held = None  # Frees the last one first.
                held = target(*args)
                connection.send([None])
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            connection.send(_first_cause(error))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[2])))
