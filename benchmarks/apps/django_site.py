"""A Django project whose views query PostgreSQL and then wait. SET_UP picks its settings."""

import os
import time

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path

SET_UP = os.environ["SET_UP"]
DATABASE = {
    "ENGINE": "django.db.backends.postgresql",
    "NAME": "postgres",
    "HOST": "127.0.0.1",
    "USER": "postgres",
    **{
        "app": {},
        "persistent": {"CONN_MAX_AGE": None},
        "pool": {"OPTIONS": {"pool": {"min_size": 20, "max_size": 20}}},
    }[SET_UP],
}
settings.configure(
    ALLOWED_HOSTS=["*"],
    DATABASES={"default": DATABASE},
    INSTALLED_APPS=["vthreads.django"] if SET_UP == "app" else [],
    ROOT_URLCONF=__name__,
)
app = get_wsgi_application()

from django.db import models  # noqa: E402


class Product(models.Model):
    name = models.TextField()

    class Meta:
        app_label, db_table = "shop", "product"


def page(request):
    name = Product.objects.get(id=7).name
    time.sleep(0.1)
    return HttpResponse(name)


def events(request):
    def generate():
        for _ in range(2):
            yield f"data: {Product.objects.get(id=7).name}\n\n"
            time.sleep(float(request.GET["pause"]))

    return StreamingHttpResponse(generate(), content_type="text/event-stream")


urlpatterns = [path("page", page), path("events", events)]
