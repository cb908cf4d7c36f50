"""A project for Django's own commands. DATABASE names a database that exists."""

import os

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ["DATABASE"],
        "HOST": "127.0.0.1",
        "USER": "postgres",
    }
}
DATABASES["replica"] = {**DATABASES["default"], "TEST": {"MIRROR": "default"}}
INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", *os.environ["APP"].split()]
ALLOWED_HOSTS, ROOT_URLCONF, SECRET_KEY, STATIC_URL = ["*"], "views", "test", "/static/"
