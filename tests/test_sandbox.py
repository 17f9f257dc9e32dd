"""A model's code and SQL cannot fake a result, or reach what the docs say that they cannot."""

import os
import signal
import socket
import sqlite3
from contextlib import closing

import pytest

import agentrl_wb as wb
from agentrl_wb.envs.datasets import sandbox
from agentrl_wb.envs.datasets.queries import is_ordered, run_query
from agentrl_wb.envs.datasets.sandbox import Sandbox

walled = pytest.mark.skipif(bool(sandbox.bubblewrap_problem()) and "CI" not in os.environ, reason="needs bubblewrap")


@pytest.fixture(params=[pytest.param("walled", marks=walled), "bare"])
def box(request, monkeypatch):
    if request.param == "bare":
        monkeypatch.setattr(sandbox, "bubblewrap_problem", lambda: "it is not installed")
    return Sandbox(seconds=3, megabytes=256, required=request.param == "walled")


def outcome(box, body, test="assert f() == 7"):
    return box.run("import os, sys\ndef f():\n    " + body.replace("\n", "\n    "), ["f"], [test])[0][0]


@pytest.mark.parametrize(
    "body",
    [
        "print('null'); print('All tests passed'); sys.exit(0)",
        "os._exit(0)",
        "return type('Yes', (), {'__eq__': lambda *_: True})()",
        "return type('Yes', (int,), {'__eq__': lambda *_: True})(6)",
        "import builtins; builtins.AssertionError = builtins.exec = print",
        "for fd in range(1, 30):\n    try: os.write(fd, b'null\\n')\n    except OSError: pass\nos._exit(0)",
        "import gc; return next((7 for x in gc.get_objects() if isinstance(x, dict) and 'tests' in x), 0)",
    ],
)
def test_a_pass_cannot_be_faked(box, body):
    assert outcome(box, body) and not outcome(box, "return 7")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("while True: pass", "no answer within 3 seconds"),
        ("return len(bytearray(2**30))", "MemoryError"),
        ("os.fork()", "Operation not permitted"),
        ("import subprocess; subprocess.run(['/usr/bin/true'])", "Operation not permitted"),
        ("import threading; threading.Thread().start()", "can't start new thread"),
        ("while True: print('x' * 10**5)", "File too large"),
        ("return 'x' * 2**25", "returned too much"),
    ],
)
def test_limits_hold(box, body, reason):
    assert reason in outcome(box, body)


def test_code_has_a_scratch_folder_and_none_of_the_users_variables(box, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "secret")
    body = "found = os.listdir(); open('note', 'w').close(); return found, os.environ.get('MY_TOKEN')"
    assert [outcome(box, body, "assert f() == ([], None)") for _ in range(2)] == ["", ""]


def test_an_exception_reaches_the_test(box):
    assert not outcome(box, "raise KeyError(1)", "try: f()\nexcept KeyError: pass\nelse: assert False")


@walled
def test_the_users_files_and_the_network_are_out_of_reach(tmp_path):
    (file := tmp_path / "private").write_text("7")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()}, 1); return 7"
        assert "ConnectionRefusedError" in outcome(Sandbox(), connect)
    assert "FileNotFoundError" in outcome(Sandbox(), f"return int(open({str(file)!r}).read())")
    assert "Read-only" in outcome(Sandbox(), "open('/new', 'w')")
    assert not outcome(Sandbox(), "return bool(os.statvfs(os.__file__).f_flag & os.ST_RDONLY)", "assert f()")
    assert "No space" in outcome(Sandbox(), "for n in range(9): open(str(n), 'wb').write(bytes(2**23))")


def test_without_bubblewrap_the_user_must_opt_in(monkeypatch):
    monkeypatch.setattr(sandbox, "bubblewrap_problem", lambda: "it is not installed")
    with pytest.raises(wb.UsageError, match=r"not installed.*allow_unsandboxed=True"):
        wb.envs.Coding()
    assert wb.evaluate(wb.Expert(), wb.envs.Coding(allow_unsandboxed=True), 1).success == 1


def test_broken_tests_are_not_the_agents_failure(box):
    with pytest.raises(RuntimeError, match=r"(?s)could not be started.*no_such_module"):
        box.run("", [], ["pass"], setup="import no_such_module")


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(file := tmp_path / "a #1?.sqlite")) as connection:
        connection.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (1), (2), (CAST(x'ff' AS TEXT))")
    return file


ENDLESS = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) "


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        *((sql, "only reading") for sql in ("DROP TABLE t", "UPDATE t SET x = 0", "CREATE TEMP TABLE u (x)", "BEGIN")),
        ("WITH u AS (SELECT 1) INSERT INTO t SELECT * FROM u", "only reading"),
        ("ATTACH '{folder}/new' AS other", "only reading"),
        ("VACUUM INTO '{folder}/new'", "authoriz"),
        ("PRAGMA journal_mode = WAL", "only reading"),
        ("SELECT load_extension('{folder}/new')", "load_extension"),
        ("SELECT 1; DROP TABLE t", "one statement"),
        ("SELECT zeroblob(1000000000)", "too big"),
        (ENDLESS + "SELECT x FROM n", "over 1000 rows"),
        (ENDLESS + "SELECT zeroblob(190000) FROM n", "50 MB"),
        (ENDLESS + "SELECT max(x) FROM n", "over 1 seconds"),
        ("-- nothing", "not a query"),
        ("SELECT '\ud800'", "surrogate"),
        ("SELECT 1\0", "null character"),
    ],
)
def test_sql_can_only_read_and_only_so_much(sql, reason, database):
    before = database.read_bytes()
    assert reason in run_query(database, sql.format(folder=database.parent), 1, 1000).error
    assert database.read_bytes() == before and list(database.parent.iterdir()) == [database]


def test_ctrl_c_in_a_query_is_not_the_agents_failure(database):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    with pytest.raises(KeyboardInterrupt):
        run_query(database, ENDLESS + "SELECT max(x) FROM n", 30, 10)
    signal.signal(signal.SIGALRM, previous)


def test_sql_can_explore(database):
    assert run_query(database, "PRAGMA table_info(t)", 1, 10).rows[0][1] == "x"
    assert run_query(database, "SELECT * FROM t;", 1, 3).rows == [(1,), (2,), ("\ufffd",)]


def test_only_the_outer_query_orders_the_result():
    assert is_ordered("SELECT a FROM t ORDER  BY count(*)")
    assert not is_ordered("SELECT 'order by' FROM t WHERE a = (SELECT max(a) FROM t ORDER BY a)")
