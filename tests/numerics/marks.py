"""Each test marks the line that it expects with a comment, such as `# here`."""

import linecache

import gradjax


def mark_of(place):
    """The comment on the line of an origin or a peak."""
    return linecache.getline(place.file, place.line).partition("  # ")[2].strip()


def text_of(report):
    return " ".join(str(report).split())


def found(fn, *args, **expected):
    """The report, after a check that its origin is at `# here` and has the expected fields."""
    report = gradjax.check_numerics(fn)(*args)
    assert report.origin is not None, report
    assert {name: getattr(report.origin, name) for name in expected} == expected, report
    assert report.origin.cause == "input" or mark_of(report.origin) == "here", report
    return report


def healthy(fn, *args):
    report = gradjax.check_numerics(fn)(*args)
    assert report.origin is None, report
    return report
