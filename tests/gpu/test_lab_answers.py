"""`willitfit verify` on every lab: right answers pass, wrong ones lose points, each by a margin."""

from pathlib import Path

import pytest

from willitfit_grader import course, personal
from willitfit_grader.authoring import trial_answers, verify

pytestmark = pytest.mark.gpu
ROOT = Path(__file__).parents[2]


# Each answer to the project's last question trains a real model, for half a minute.
LABS = [
    pytest.param(name, marks=pytest.mark.slow) if name == "project" else name
    for name in course.lab_names(ROOT)
]


def test_the_project_in_brief():
    master = course.load_master(ROOT, "project")
    assert verify.layout_problems(master) == []
    trials = list(verify.trials(master, only="held_out_loss"))
    with verify.Bench(master) as bench:
        trials += [bench.try_answer(trial_answers.reference(question)) for question in master.questions[1:]]
    assert [(t.answer.question, t.answer.description, t.problem) for t in trials if t.problem] == []


@pytest.mark.parametrize("name", LABS)
def test_verify(name):
    master = course.load_master(ROOT, name)
    assert verify.layout_problems(master) == []
    trials = list(verify.trials(master))
    assert [(t.answer.question, t.answer.description, t.problem) for t in trials if t.problem] == []
    measured = {t.answer.question for t in trials if t.passed and any(o.figures for o in t.outcomes)}
    share = 0.5 if personal.is_personal(master) else 0.75  # naming the faults needs no measurement of ours
    assert len(measured) >= share * len(master.questions), "most questions are decided by memory"


@pytest.mark.parametrize(
    ("name", "question"), [("activations", "predict_kept"), ("optimizers", "predict_state_bytes")]
)
def test_no_hidden_size_lets_the_allocators_rounding_fail_a_right_prediction(name, question):
    trials = list(verify.size_trials(course.load_master(ROOT, name), question, secrets=5))
    assert [trial.problem for trial in trials] == [""] * 8


@pytest.mark.slow
@pytest.mark.parametrize("name", course.lab_names(ROOT))
def test_the_solutions_pass_with_any_secret(name):
    trials = verify.size_trials(course.load_master(ROOT, name), secrets=5)
    assert [(t.answer.question, t.answer.description, t.problem) for t in trials if t.problem] == []
