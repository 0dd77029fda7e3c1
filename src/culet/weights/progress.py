"""The bar that a terminal shows while weights load."""

import weakref

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn


class LoadingBar:
    """Leaves the screen once every tensor in `tensor_bytes` has been read, or when it is dropped."""

    def __init__(self, tensor_bytes: dict[str, int]) -> None:
        self._unread_bytes = dict(tensor_bytes)
        console = Console(stderr=True)
        self._progress = Progress(
            "Loading weights",
            BarColumn(),
            DownloadColumn(),
            TransferSpeedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._progress.add_task("", total=sum(tensor_bytes.values()))
        if console.is_terminal:
            self._progress.start()
        self._stop = weakref.finalize(self, self._progress.live.stop)

    def mark_read(self, name: str) -> None:
        self._progress.advance(self._task, self._unread_bytes.pop(name, 0))
        if not self._unread_bytes:
            self._stop()
