"""Prints one line that counts the tests in JUnit reports, and fails if any test did."""

import sys
from collections import Counter
from xml.etree import ElementTree


def outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    skip = case.find("skipped")
    if skip is None:
        return "failed" if case.get("status") == "fail" else "passed"
    # ctest also calls a test skipped when its program is missing.
    unplanned = case.get("status") == "notrun" and not skip.get("message", "").startswith("SKIP_")
    return "failed" if unplanned else "skipped"


def main(reports: list[str]) -> int:
    counts: Counter[str] = Counter()
    for report in reports:
        try:
            counts.update(map(outcome, ElementTree.parse(report).iter("testcase")))
        except (OSError, ElementTree.ParseError) as error:
            print(f"{report} cannot be read, which counts as a failure: {error}", file=sys.stderr)
            counts["failed"] += 1
    print(", ".join(f"{counts[name]} {name}" for name in ("passed", "failed", "skipped")))
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
