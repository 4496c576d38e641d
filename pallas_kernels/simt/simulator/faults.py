"""How the simulator stops a kernel that has gone wrong."""

import numpy as np


class FaultError(Exception):
    """A thread, counted through the whole grid, did what a GPU doesn't allow."""

    def __init__(self, thread: int, deed: str) -> None:
        super().__init__(thread, deed)
        self.thread, self.deed = thread, deed


def forbid(wrong: np.ndarray, threads: np.ndarray, deed: str, *details: np.ndarray) -> None:
    """Raises for the first `wrong` entry. Its `details` fill the braces in `deed`.

    The first axis of `wrong` runs over `threads`.
    """
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0])
        deed = deed.format(*(detail[first[: detail.ndim]] for detail in details))
        raise FaultError(threads[first[0]], deed)
