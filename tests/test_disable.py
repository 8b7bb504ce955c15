"""`EBBTIDE_DISABLE` makes sessions do nothing."""

import os

import pytest
from support import PLAIN, assert_same, mlp, moved_bytes, run_python, session, step

from ebbtide import OffloadSession, skip_offload


@pytest.mark.parametrize(
    ("value", "moves"),
    [
        *((value, False) for value in ["1", "true", " TRUE\r", "yes", "on", '"1"']),
        *((value, True) for value in ["0", "", " ", "False", "no", "off"]),
    ],
)
def test_the_variable_is_read_as_a_yes_or_a_no(monkeypatch, value, moves):
    monkeypatch.setenv("EBBTIDE_DISABLE", value)
    model, managed = mlp(), session()
    assert_same(step(managed, model), step(PLAIN, model))
    assert (moved_bytes(managed.stats()) > 0) == moves


def test_any_other_value_is_refused(monkeypatch):
    monkeypatch.setenv("EBBTIDE_DISABLE", "maybe")
    with pytest.raises(ValueError, match='EBBTIDE_DISABLE is "maybe"; set it to 1'):
        OffloadSession()


def test_a_disabled_session_keeps_its_life_cycle(monkeypatch, tmp_path):
    monkeypatch.setenv("EBBTIDE_DISABLE", "1")
    managed = session(0, strict=True)
    with pytest.raises(KeyError), managed:
        raise KeyError
    with managed:
        assert skip_offload(OffloadSession.get_active)() is managed
        with pytest.raises(RuntimeError, match="already active"), session():
            pass
    assert OffloadSession.get_active() is None
    with pytest.raises(RuntimeError, match="EBBTIDE_DISABLE is set"):
        managed.save_trace(tmp_path / "trace.json")
    managed.close()
    with pytest.raises(RuntimeError, match="closed"), managed:
        pass


def test_it_needs_no_compiler_and_says_so_once(tmp_path):
    variables = {"EBBTIDE_DISABLE": "1", "EBBTIDE_CACHE_DIR": tmp_path, "CXX": "false"}
    source = "from support import *\nfor _ in range(2): step(session(), mlp())"
    result = run_python(source, env=os.environ | variables)
    assert result.stderr.count("EBBTIDE_DISABLE is set") == 1
    assert not any(tmp_path.iterdir())
