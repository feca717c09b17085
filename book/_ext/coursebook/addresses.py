"""Where the site and its notebooks are published. With no repository set, nothing links to either."""

import os
import re
from dataclasses import dataclass

from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.errors import ConfigError

BRANCH = "colab"  # Colab opens notebooks from a repository, so the Pages workflow pushes them here


@dataclass(frozen=True)
class Repository:
    owner: str
    name: str

    @classmethod
    def parse(cls, address: str) -> "Repository":
        match = re.fullmatch(r"(?:https://github\.com/)?([\w-]+)/([\w.-]+?)(?:\.git)?/?", address.strip())
        if not match:
            raise ConfigError(f"Colab opens notebooks from GitHub: give OWNER/NAME there, not {address!r}")
        return cls(*match.groups())

    def site_url(self, path: str) -> str:
        host = f"{self.owner.lower()}.github.io"
        folder = "" if self.name.lower() == host else f"{self.name}/"
        return f"https://{host}/{folder}{path}"

    def colab_url(self, path: str) -> str:
        return f"https://colab.research.google.com/github/{self.owner}/{self.name}/blob/{BRANCH}/{path}"


def chapter_path(page: str) -> str:
    return f"notebooks/chapter-{page}.ipynb"  # many a lab has its chapter's name, and both get downloaded


def slides_path(page: str) -> str:
    return f"slides/{page}.html"


def lab_path(lab: str) -> str:
    return f"labs/{lab}.ipynb"


def find_repository(app: Sphinx, config: Config) -> None:
    theme = config.html_theme_options
    address = os.environ.get("WILLITFIT_REPOSITORY") or theme.get("repository_url")
    config.repository = found = Repository.parse(address) if address else None
    if found:
        theme["repository_url"] = f"https://github.com/{found.owner}/{found.name}"
        theme["use_repository_button"] = theme["use_issues_button"] = True


def setup(app: Sphinx) -> None:
    app.add_config_value("repository", None, "env", types=[Repository])
    app.connect("config-inited", find_repository)
