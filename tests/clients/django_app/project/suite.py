"""Tests of the project, for Django's runner and for pytest-django."""

import pytest
from django.contrib.auth.models import User
from django.db import connection, connections
from django.test import TestCase, TransactionTestCase

import vthreads


class TestInTransaction(TestCase):
    @classmethod
    def setUpTestData(cls):
        User.objects.create(username="shared")

    @pytest.mark.simulated
    def test_the_classs_data_is_there(self):
        assert User.objects.count() == 1 and connection.settings_dict["NAME"].startswith("test_")


class TestWithThreads(TransactionTestCase):
    databases = {"default", "replica"}

    def test_a_thread_sees_what_is_committed(self):
        User.objects.create(username="committed")
        assert User.objects.using("replica").count() == 1
        assert vthreads.run(lambda: (User.objects.count(), connections.close_all()))[0] == 1


@pytest.mark.django_db
@pytest.mark.simulated(runs=2)
def test_each_run_has_a_transaction_of_its_own():
    User.objects.create(username="once")
