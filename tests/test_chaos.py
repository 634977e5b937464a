import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.chaos.check import check
from benchmarks.chaos.journal import Entry
from benchmarks.chaos.plan import BROKER, CALLER, Node, Tree, make_plan
from benchmarks.chaos.run import Run


def test_a_short_run_has_no_violation():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.chaos", "--tasks=100", "--kills=6", "--seed=1"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for victim in ("broker", "caller", "root", "middle", "middle.replica", "leaf"):
        assert f"1 {victim}," in done.stdout.replace(")", ",")


@pytest.mark.parametrize(("sabotage", "rule"), [("outbox", "ending"), ("duplicates", "repeat")])
async def test_the_checker_notices_sabotage(private_broker, tmp_path, sabotage, rule):
    plan = make_plan(seed=2, tasks=120, kills=3, spare=(BROKER, CALLER, "leaf.replica"))
    result = await Run(plan, private_broker, tmp_path, sabotage=sabotage, patience=4).result()
    assert rule in {violation.rule for violation in result.violations}


def history():
    """A root with two children, one after the other, with nothing wrong."""

    def task(path, *inner):
        return [
            Entry("started", path, f"id of {path}"),
            Entry("began", path, "first"),
            Entry("finished", path, ["first", 1]),
            *inner,
            Entry("began", path, "last"),
            Entry("finished", path, ["last", 2]),
            Entry("returned", path),
            *([Entry("received", path)] if "/" in path else []),
        ]

    return [Entry("accepted", "0", "id of 0"), *task("0", *task("0/0"), *task("0/1")), ended()]


def ended(event="ended", **changes):
    children = [{"path": f"0/{n}", "first": 1, "children": [], "last": 2} for n in range(2)]
    answer = {"path": "0", "first": 1, "children": children, "last": 2}
    outcome = {"state": "completed", "errors": [], "answer": answer, "tokens": 60}
    return Entry(event, "0", outcome | changes)


def broken_rules(entries, kind="plain", limit=0, left_open=None):
    root = Node(path="0", children=[Node(path="0/0"), Node(path="0/1")])
    violations = check([Tree(root=root, kind=kind, limit=limit)], entries, left_open or {})
    return {violation.rule for violation in violations}


@pytest.mark.parametrize(("kind", "enough"), [("turns", 3), ("open_tasks", 2), ("tokens", 60)])
def test_the_checker_holds_a_tree_to_its_budget(kind, enough):
    assert broken_rules(history(), kind, enough) == set()
    too_little = enough - (10 if kind == "tokens" else 1)
    assert broken_rules(history(), kind, too_little) == {"budget"}


@pytest.mark.parametrize(
    ("ending", "rule"),
    [
        ([], "ending"),
        ([ended(state="failed", errors=["poison"])], "ending"),
        ([ended(), ended("audited", state="canceled")], "ending"),
        ([ended(answer="another")], "answer"),
        ([ended(tokens=50)], "budget"),
        ([Entry("began", "0", "first"), ended()], "repeat"),
        ([Entry("started", "0/1", "id of 0/1"), ended()], "repeat"),
        ([Entry("accepted", "0", "another id"), ended()], "repeat"),
        ([ended(), Entry("exited", "leaf", 1)], "process"),
    ],
)
def test_the_checker_names_the_broken_rule(ending, rule):
    assert broken_rules(history()[:-1] + ending) == {rule}


def test_the_checker_counts_what_is_left_open():
    assert broken_rules(history(), left_open={"open tasks": 0}) == set()
    assert broken_rules(history(), left_open={"open tasks": 1}) == {"left-open"}
