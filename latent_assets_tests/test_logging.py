"""The package escapes its own log messages, and leaves its host's logging as it is."""

import logging

from latent_assets_tests.datasets import REPOSITORY


def test_the_factory_of_records_is_pythons():
    assert logging.getLogRecordFactory() is logging.LogRecord


def test_every_module_takes_its_logger_from_get_logger():
    modules = (REPOSITORY / "latent_assets").rglob("*.py")
    assert [path for path in modules if "getLogger(__name__)" in path.read_text()] == []
