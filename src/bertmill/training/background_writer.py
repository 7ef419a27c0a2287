"""The thread that writes a checkpoint while training continues."""

import logging
import threading
from collections.abc import Callable
from typing import Any, Self

logger = logging.getLogger(__name__)


class BackgroundWriter:
    """Runs one write at a time in a thread, and raises its error in the caller's thread.

    As a context manager, it waits for the last write, whether or not the block raises an exception.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._write: Callable[[], None] | None = None
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: Any, exception: Any, exception_traceback: Any) -> None:
        try:
            self.wait()
        except Exception as error:
            if exception is None:
                raise
            # The exception of the block is why training ended, so it is the one that propagates.
            logger.warning(str(error))

    def start(self, write: Callable[[], None]) -> None:
        """Wait for the previous write, and then call `write` in a new thread."""
        self.wait()
        # Freeing pinned memory is a CUDA call, so the data of `write` is released by `wait`, not by the thread.
        self._write = write
        thread = threading.Thread(target=self._run_write, args=[write], name="checkpoint-writer")
        thread.start()
        self._thread = thread

    def wait(self) -> None:
        """Wait for the write in progress, if any, and raise its error."""
        if self._thread:
            self._thread.join()
        self._thread = None
        self._write = None
        if error := self._error:
            self._error = None
            raise error

    def raise_if_failed(self) -> None:
        """Like `wait`, but return immediately if the write is still in progress."""
        if self._thread and not self._thread.is_alive():
            self.wait()

    def _run_write(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            self._error = error
