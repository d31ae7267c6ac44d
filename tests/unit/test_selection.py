"""CI's choice of tests leaves no test function and no feature out."""

from types import SimpleNamespace

import pytest

from tests.support import selection
from tests.support.commands import ROOT


class Case(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__

    def get_closest_marker(self, name):
        return name if name in self.marks else None


def cases(function, *marks_of_each):
    path = ROOT / "tests/integration/test_file.py"
    return [Case(nodeid=f"{function}[{index}]", path=path, marks=marks) for index, marks in enumerate(marks_of_each)]


@pytest.mark.parametrize("turn", range(3))
def test_ci_runs_every_function_and_every_usual_case_once(turn):
    items = [*cases("core", ["core"], ["core"]), *cases("mixed", ["slow"], []), *cases("slow", *[["slow", "core"]] * 3)]
    quick, rest = selection.quick(items), selection.rest(items, turn)
    assert [item.nodeid for item in quick] == ["core[0]"]
    assert {item.nodeid for item in rest} >= {"core[1]", "mixed[1]", f"slow[{turn}]"} and not quick & rest


def test_each_feature_names_a_test():
    for start in selection.FEATURES.values():
        file, function = start.partition("[")[0].split("::")
        assert f"def {function}(" in (ROOT / "tests/integration" / file).read_text(), start
