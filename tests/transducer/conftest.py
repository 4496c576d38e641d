import pytest

from jrnn.transducer import _tiles


@pytest.fixture
def tile(monkeypatch):
    """`tile(rows, frames, counts)` sets the tile's size, so that a small batch has several."""

    def force(*sizes):
        monkeypatch.setattr(_tiles, "_choose_tile", lambda *_: _tiles._Tile(*sizes))

    return force
