"""A pytest plugin that puts a GPU in place before any conftest.py or test module imports torch.

It does nothing until `--willitfit-gpu` or the setting `willitfit_gpu` names a card.
"""

import pytest

from .errors import WillItFitError

_HELP = "a virtual card such as t4, or `auto` for the real GPU if there is one and else a virtual T4"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("willitfit").addoption("--willitfit-gpu", metavar="CARD", help=_HELP)
    parser.addini("willitfit_gpu", _HELP)


def _card(config: pytest.Config) -> str:
    return config.known_args_namespace.willitfit_gpu or config.getini("willitfit_gpu")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if card := _card(early_config):
        from .device import setup

        try:
            setup(None if card == "auto" else card, quiet=True)
        except WillItFitError as error:
            raise pytest.UsageError(f"willitfit: {error}") from None


def pytest_report_header(config: pytest.Config) -> str | None:
    if not _card(config):
        return None
    from .device import device_label

    return f"GPU: {device_label()}"
