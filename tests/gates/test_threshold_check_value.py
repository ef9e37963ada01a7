"""`detgate.check`."""

import json
from xml.etree import ElementTree

import pytest


@pytest.mark.parametrize("flags", [[], ["-n2"]])
def test_check_without_model_appears_in_every_report(project, flags):
    (project.path / "conftest.py").unlink()
    project.write_ini()
    project.write_tests("""
        import numpy

        def test_it(detgate):
            detgate.check("size <in> MB", numpy.float32(12.5), at_most=10)
            detgate.check("layers", 3, at_least=1, at_most=3)
    """)
    report_flags = [f"--detgate-{name}=r.{name}" for name in ("json", "markdown", "html")]
    result = project.run(*report_flags, "--junitxml=r.xml", *flags)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["size <in> MB is 12.500, above 10", "*FAIL  size <in> MB*", "1 of 3 gates failed"])
    gates = json.loads((project.path / "r.json").read_text())["gates"]
    assert [gate["passed"] for gate in gates] == [False, True, True]
    assert all("size &lt;in&gt; MB" in (project.path / name).read_text() for name in ("r.markdown", "r.html"))
    assert next(ElementTree.parse(project.path / "r.xml").iter("property")).get("value") == "12.5"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("float('nan'), at_most=1", "must be a finite number"),
        ("1, at_least=float('nan')", "must be a finite number"),
        ("None, at_most=1", "must be a finite number"),
        ("'0.5', at_most=1", "must be a finite number"),
        ("1 < 2, at_least=0", "must be a finite number"),
        ("1", "has no limit"),
        ("1, at_least=2, at_most=1", "Swap them"),
    ],
)
def test_check_invalid_arguments_fail_even_under_xfail(project, arguments, message):
    project.write_tests(f"@pytest.mark.xfail\ndef test_it(detgate): detgate.check('x', {arguments})")
    result = project.run()
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert message in result.flat_text


def test_check_in_fixture_or_through_getfixturevalue_fails_test(project):
    project.write_tests("""
        @pytest.fixture
        def checked(request):
            request.getfixturevalue("detgate").check("x", 2, at_most=1)

        def test_a(checked): ...
        def test_b(request): request.getfixturevalue("detgate").check("x", 2, at_most=1)
        def test_c(): ...
    """)
    project.run().assert_outcomes(failed=2, passed=1)
    project.run("-k", "test_b").assert_outcomes(failed=1)
