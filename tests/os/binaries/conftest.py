from tests.services import package  # noqa: F401
