import json
import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from made_up_records import record, write
from mutations import mutated, spliced

from tvmops import InvalidArgumentError
from tvmops.artifacts import logs, records

A, B = record(speedup=2.0), record(speedup=3.0)
LINE_A, LINE_B = (r.to_json().encode() for r in (A, B))
BOM = b"\xef\xbb\xbf"


def read(path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return list(logs.read(path)), [str(w.message) for w in caught]


@pytest.mark.parametrize(
    "text",
    [
        LINE_A + b"\n" + LINE_B,
        BOM + LINE_A + b"\r\n" + BOM + LINE_B + b"\r\n",
        b"\n\n" + LINE_A + b"\n  \n" + LINE_B + b"\n\n",
        LINE_A + b"\n" + LINE_B + b"\n" + LINE_A[:200],
        LINE_A + b"\n" + LINE_B + b"\n" + LINE_A[:-1],
        LINE_A + BOM + LINE_A[:300] + LINE_B + b"\n",
    ],
    ids=["no last newline", "marks and CRLF", "blank lines", "cut", "just cut", "joined"],
)
def test_a_log_as_editors_and_kills_leave_it_loads_and_grows(tmp_path, text):
    path = write(tmp_path, A)
    path.write_bytes(text)
    assert read(path) == ([A, B], [])
    write(tmp_path, A)
    assert read(path) == ([A, B, A], [])


def test_a_record_may_be_cut_anywhere(tmp_path):
    odd = record(problem='é {"format": }} \\ \n', times=(1.5e-05,), hardware={"a": -1})
    line = odd.to_json().encode()
    path = write(tmp_path, A)
    path.write_bytes(b"".join(line[:end] + LINE_B + b"\n" for end in range(len(line))))
    assert read(path) == ([B] * len(line), [])


@pytest.mark.parametrize("before", [b"", BOM, LINE_B[:99]], ids=["alone", "mark", "after a cut"])
def test_a_whole_line_gets_its_newline(tmp_path, before):
    path = write(tmp_path, A)
    path.write_bytes(before + LINE_A)
    write(tmp_path, B)
    assert path.read_bytes() == before + LINE_A + b"\n" + LINE_B + b"\n"


@pytest.mark.parametrize("length", [logs.LONGEST_LINE - 9, logs.LONGEST_LINE, 3 << 20])
def test_a_record_after_a_long_cut_line_is_kept(tmp_path, length):
    path = write(tmp_path, A)
    path.write_bytes(b'{"format": 1, "problem": "'.ljust(length, b"x"))
    write(tmp_path, B)
    assert read(path)[0] == [B]


@pytest.mark.parametrize(
    "line",
    [LINE_B[:-1] + b",}", LINE_B.replace(b"winner", b"best"), b"words", b'{"a":' * 100_000],
    ids=["syntax", "field", "no object", "deep"],
)
def test_a_damaged_last_line_is_not_taken_for_a_cut_one(tmp_path, line):
    path = write(tmp_path, A)
    path.write_bytes(LINE_A + b"\n" + line)
    found, (warning,) = read(path)
    assert found == [A] and warning.startswith(f"{path}, line 2: ")
    write(tmp_path, B)
    assert read(path)[0] == [A, B]


def altered(**fields):
    return json.dumps(json.loads(LINE_A) | fields).encode()


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (LINE_A[:90], "not JSON"),
        (b"\xff\xfe\x00", "not UTF-8"),
        (LINE_A.replace(b"threads", b"thr\xe9ads"), "not UTF-8"),
        (b"[" * 100_000, "not JSON"),
        (b"x" * (3 << 20), "longer than 1 MiB"),
        (b"__import__('os').abort()", "not JSON"),
        (b"[]", "wrong form"),
        (b'{"format": 1}', "'workload' is missing"),
        (LINE_A.replace(b"[20, 80]", b"[80, 20]"), "row_range"),
        (altered(format=2), "format 2"),
        (altered(format=0), "no format 0"),
        (altered(declaration=""), "is empty"),
        (altered(date="yesterday"), "its date is 'yesterday'"),
        (altered(kind="Winner"), "one of trial, winner, no gain"),
        (altered(times=[0]), "positive"),
        (altered(times=[10**400]), "positive"),
        (altered(times=[float("nan")]), "positive"),
        (altered(times=[], default_times=[], status="crashed"), "positive"),
        (altered(schedule={"wide_rows.unroll": 96}), "one of 1, 2, 4, 8, but the record gives 96"),
        (altered(schedule={"wide_rows.unroll": 2.0}), "gives 2.0"),
        (altered(schedule={"rule": "team_rows"}), "gives 'team_rows'"),
        (altered(schedule={"speed": 1}), "no setting named 'speed'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_record_is_skipped_with_one_warning(tmp_path, line, reason):
    path = write(tmp_path, A)
    path.write_bytes(text := b"\n".join([LINE_A, line, LINE_B, b""]))
    found, (warning,) = read(path)
    assert found == [A, B] and warning.startswith(f"{path}, line 2: ") and reason in warning
    assert path.read_bytes() == text
    write(tmp_path, A)
    assert read(path) == ([A, B, A], [])


@settings(max_examples=300)
@given(mutated(json.loads(LINE_A)))
def test_any_value_in_any_field_gives_a_usable_record_or_a_reason(content):
    try:
        found = records.parse(json.dumps(content))
    except ValueError as error:
        assert str(error)
    else:
        assert 0 < found.speedup < math.inf and records.parse(found.to_json()) == found
        assert found.subject in {found.subject} and found.tuning in {found.tuning}


@given(spliced(LINE_A + b"\n"))
def test_any_bytes_cost_at_most_their_own_records(tmp_path_factory, middle):
    path = tmp_path_factory.mktemp("log") / "log.jsonl"
    path.write_bytes(b"\n".join([LINE_B, middle, LINE_B, b""]))
    found, _ = read(path)
    assert len(found) >= 2 and found[0] == found[-1] == B


def test_a_file_that_is_no_log_gets_few_warnings(tmp_path):
    (path := tmp_path / "log.jsonl").write_text("some,other,table\n" * 5000)
    _, said = read(path)
    assert len(said) == logs.MOST_WARNINGS + 1 and "in all, 5000 records" in said[-1]


def test_a_date_in_another_zone_is_the_same_date():
    dates = "2026-03-01T00:30:00+00:00", "2026-02-28 19:00:00-0530", "2026-03-01T00:30:00Z"
    assert {records.parse(altered(date=date).decode()).date for date in dates} == {dates[0]}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "latin-1"])
def test_another_encoding_gets_one_warning(tmp_path, encoding):
    path = write(tmp_path, *[A] * 20)
    path.write_text(path.read_text().replace("threads", "unités"), encoding)
    found, (warning,) = read(path)
    assert not found and warning.startswith(f"{path}, line 1: ") and "not UTF-8" in warning
    write(tmp_path, B)
    assert read(path)[0] == [B]


def test_a_bad_byte_hides_no_other_damage(tmp_path):
    path = write(tmp_path, A)
    path.write_bytes(b"\n".join([b"\xff" + LINE_A[1:], b"[]", LINE_B, b""]))
    found, said = read(path)
    assert found == [B]
    assert {w.partition(": ")[0] for w in said} == {f"{path}, line 1", f"{path}, line 2"}


def test_jobs_share_a_log(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        paths = list(pool.map(lambda _: write(tmp_path, A, B), range(100)))
    assert read(paths[0]) == ([A, B] * 100, [])


def test_a_log_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidArgumentError, match="cannot be written"):
        write(tmp_path / "file", A)
