"""An ordinary Django project in one file. Django ties a database connection to its thread."""

import os
import threading

from django.conf import settings
from django.core.cache import cache
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpResponse
from django.urls import path
from django.utils import timezone

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1"],
    MIDDLEWARE=["django.middleware.common.CommonMiddleware"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}},
    CACHES={
        "default": {
            "BACKEND": "django.core.cache.backends.redis.RedisCache",
            "LOCATION": f"redis://127.0.0.1:{os.environ.get('REDIS_PORT')}",
        }
    },
)
crowd = threading.Barrier(int(os.environ["CROWD"]))


def meet(request, number):
    zone = timezone.get_fixed_timezone(number)
    with connection.cursor() as cursor, timezone.override(zone):
        cursor.execute("create temporary table mine as select %s", [number])
        crowd.wait(20)
        cursor.execute("select * from mine")
        return HttpResponse(f"{cursor.fetchall()} {timezone.get_current_timezone() is zone}")


def count(request):
    cache.add("count", -1)
    return HttpResponse(f"{cache.incr('count')}")


urlpatterns = [path("meet/<int:number>", meet), path("count", count)]
app = get_wsgi_application()
