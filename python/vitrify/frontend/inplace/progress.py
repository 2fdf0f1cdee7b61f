"""A line on the terminal for as long as a slow compile lasts."""

import sys
import threading
import time

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

DELAY_SECONDS = 1.0
"""A shorter wait needs no explanation, and the line would only flicker."""

REFRESH_SECONDS = 0.1


class Progress:
    """Shows nothing unless standard error is a terminal, and leaves nothing behind."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._start = time.monotonic()
        self._finished = threading.Event()
        self._painter = threading.Thread(target=self._paint, name="vitrify-progress", daemon=True)
        if sys.stderr is not None and sys.stderr.isatty():
            self._painter.start()

    def finish(self) -> None:
        self._finished.set()
        if self._painter.is_alive():
            self._painter.join()

    def _paint(self) -> None:
        if self._finished.wait(DELAY_SECONDS):
            return
        spinner = Spinner("dots", self._text())
        with Live(
            spinner,
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as live:
            while not self._finished.is_set():
                spinner.update(text=self._text())
                live.refresh()
                self._finished.wait(REFRESH_SECONDS)

    def _text(self) -> Text:
        return Text(f"Vitrify is compiling {self._subject}: {time.monotonic() - self._start:.0f} s")
