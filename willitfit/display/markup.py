"""Fills in the HTML templates of the views. Every value is escaped, unless a template marks it `safe`."""

import functools
import re
from typing import Any

import jinja2

from ..units import format_bytes

_ENVIRONMENT = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
_ENVIRONMENT.filters |= {"bytes": format_bytes, "percent": "{:.3%}".format}


@functools.cache
def _compiled(template: str) -> jinja2.Template:
    # Line ends and indentation are for the reader of the template: in a page they would show as gaps.
    return _ENVIRONMENT.from_string(re.sub(r"\n\s*", "", template))


def render(template: str, /, **values: Any) -> str:
    return _compiled(template).render(values)
