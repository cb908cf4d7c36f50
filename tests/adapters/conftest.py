from tests.io.files.conftest import compensated
from tests.services import package, postgres_port, services

__all__ = ["package", "postgres_port", "services", "compensated"]
