"""The grader runs one way: no stage imports a later one, or what drives them."""

import ast
from pathlib import Path

GRADER = Path(__file__).parents[2] / "autograder"
# Each line may import itself and the lines above it.
ORDER = [
    ["course", "dates", "personal", "tables", "text", "verdict", "authoring.setup_cell"],
    ["intake"],
    ["extract"],
    ["examine", "sandbox"],
    ["records", "outputs", "migration"],
    ["results"],
    ["sheets"],
    ["roster", "settings", "resubmission", "batch", "authoring", "term"],
    ["grade", "gradescope"],
]


def rank(parts):
    for name in (".".join(parts[:2]), parts[0]):
        for index, names in enumerate(ORDER):
            if name in names:
                return index
    raise AssertionError(f"{parts[0]} has no place in ORDER")


def imports(path):
    package = path.relative_to(GRADER).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("willitfit_grader")):
            module = node.module.split(".") if node.module else []
            base = [*package[: len(package) - node.level + 1], *module] if node.level else module[1:]
            yield from ([*base, alias.name] for alias in node.names)


def test_no_stage_imports_a_later_one():
    backwards = [
        (str(path.relative_to(GRADER)), ".".join(target))
        for path in GRADER.rglob("*.py")
        if path != GRADER / "__init__.py"
        for target in imports(path)
        if rank(target) > rank(path.relative_to(GRADER).with_suffix("").parts)
    ]
    assert backwards == []


def test_publishing_changes_no_record(quick_grade, put, right, tmp_path, monkeypatch):
    from willitfit_grader.batch import Batch

    def records():
        return {path: path.read_bytes() for path in (tmp_path / "out/records").iterdir()}

    after_batch, run = [], Batch.run
    monkeypatch.setattr(Batch, "run", lambda *arguments: (run(*arguments), after_batch.append(records())))
    sheet = "Identifier,Full name,Grade,Last modified (submission)\nParticipant 7,Ada,,2026-03-03 09:00\n"
    download = put("d.zip", {"Ada_7_assignsubmission_file/x.ipynb": right})
    rows = quick_grade(download, "--sheet", put("s.csv", sheet), "--due", "2026-03-02", "--late-penalty", 1)
    assert rows["Ada_7"]["score"] == "6" and after_batch == [records()]
