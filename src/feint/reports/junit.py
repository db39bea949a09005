"""Render a summary and its gate as JUnit XML, with one test case per check."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from feint.core.results import Summary
from feint.reports.gate_result import GateResult

SUITE_NAME = "feint"
ELEMENT_BY_OUTCOME = {"failed": "failure", "inconclusive": "error"}
"""An inconclusive check is an `error`, since CI systems show a `skipped` test as harmless."""
INVALID_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
"""The characters that XML 1.0 cannot represent, even escaped."""


def render_junit(summary: Summary, subject: str, gate_result: GateResult | None = None) -> str:
    """Return the XML document.

    Args:
        summary: The output of every test case, with all warnings.
        subject: The class name of the test cases, such as the model's name.
        gate_result: Without one, the only test case is skipped, because nothing was judged.
    """
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=SUITE_NAME)
    if gate_result is None:
        case = SubElement(suite, "testcase", classname=subject, name="robustness")
        SubElement(case, "skipped", message="No threshold was set; give --fail-under.")
        SubElement(case, "system-out").text = str(summary)
    for check in gate_result.checks if gate_result is not None else ():
        case = SubElement(suite, "testcase", classname=subject, name=check.name)
        if tag := ELEMENT_BY_OUTCOME.get(check.outcome):
            SubElement(case, tag, type=check.outcome, message=str(check)).text = str(gate_result)
        SubElement(case, "system-out").text = f"{check}\n\n{summary}"
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    indent(root)
    text = INVALID_CHARACTER_PATTERN.sub("\ufffd", tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'
