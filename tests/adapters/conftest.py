from tests.io.files.conftest import shipped
from tests.services import package, postgres_port, services

__all__ = ["package", "postgres_port", "services", "shipped"]
