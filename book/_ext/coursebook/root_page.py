"""The page at the site's root, which leads to the landing page.

Jupyter Book's own names no icon, so a browser asks for `/favicon.ico`, which is outside the site.
"""

from pathlib import Path

from sphinx.application import Sphinx


def write_root_page(app: Sphinx, exception: Exception | None) -> None:
    if exception is None and app.builder.name == "html" and app.config.root_doc != "index":
        Path(app.outdir, "index.html").write_text(
            f'<link rel="icon" href="_static/{Path(app.config.html_favicon).name}">\n'
            f'<meta http-equiv="Refresh" content="0; url={app.config.root_doc}.html">\n',
            encoding="utf-8",
        )


def setup(app: Sphinx) -> None:
    app.connect("build-finished", write_root_page)
