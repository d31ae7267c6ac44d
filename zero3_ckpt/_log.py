"""The package's few log lines, which show even if the program has not set up logging."""

import logging

_logger = logging.getLogger("zero3_ckpt")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def info(message: str) -> None:
    handler = logging.NullHandler() if _logger.hasHandlers() else logging.StreamHandler()
    _logger.addHandler(handler)
    _logger.info(message)
    _logger.removeHandler(handler)
