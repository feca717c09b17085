"""Runs as `sitecustomize` in the children of a process that has the virtual GPU.

It does next to nothing until the child imports torch or pynvml, and then attaches the same card.
"""

import os
import sys


class _AttachOnImport:
    def find_spec(self, name: str, *_: object, **__: object) -> object:
        # A program may look torch up, as setup() does, before it has chosen a card.
        is_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        if name not in ("torch", "pynvml") or not is_import or "WILLITFIT_INHERITED" not in os.environ:
            return None
        import importlib.util

        sys.meta_path.remove(self)  # type: ignore[arg-type]
        _attach()
        return importlib.util.find_spec(name)


def _attach() -> None:
    import importlib.util
    import json

    if importlib.util.find_spec("willitfit") is None:
        package = json.loads(os.environ["WILLITFIT_INHERITED"])["package"]
        spec = importlib.util.spec_from_file_location("willitfit", os.path.join(package, "__init__.py"))
        assert spec and spec.loader
        sys.modules["willitfit"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["willitfit"])
    import willitfit

    try:
        willitfit.setup(quiet=True)
    except willitfit.WillItFitError as error:
        print(f"willitfit: this process has no GPU, because {error}", file=sys.stderr)


def _run_the_hidden_sitecustomize() -> None:
    """Ours comes first on the path, and the system may have one of its own."""
    import importlib.machinery

    others = [entry for entry in sys.path if not os.path.exists(os.path.join(entry, "nvidia-smi.py"))]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        import importlib.util

        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AttachOnImport())  # type: ignore[arg-type]
    _run_the_hidden_sitecustomize()
