"""Computations in C libraries, each of about 50 ms. A library is imported only when asked for."""

import importlib
from collections.abc import Callable


def numpy() -> Callable[[], object]:
    library = importlib.import_module("numpy")
    ones = library.ones(9000, dtype=library.int64)

    def call() -> None:
        assert library.convolve(ones, ones).max() == len(ones)

    return call


def pillow() -> Callable[[], object]:
    images = importlib.import_module("PIL.Image")
    photo = images.new("RGB", (2600, 2600), (10, 20, 30))

    def call() -> None:
        assert photo.resize((100, 100), images.LANCZOS).getpixel((50, 50)) == (10, 20, 30)

    return call


def bcrypt() -> Callable[[], object]:
    library = importlib.import_module("bcrypt")
    salt = library.gensalt(10)

    def call() -> None:
        assert library.hashpw(b"password", salt).startswith(salt)

    return call


def pandas() -> Callable[[], object]:
    rows, keys = 2_000_000, 1000
    numbers = importlib.import_module("numpy").arange(rows)
    table = importlib.import_module("pandas").DataFrame({"key": numbers % keys, "value": 1.0})

    def call() -> None:
        assert table.groupby("key")["value"].sum()[0] == rows / keys

    return call
