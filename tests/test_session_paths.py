"""Where session files and their drafts go, and where a loaded cache may write."""

import os
import signal
import sys

import pytest

import kvplugins
from kvplugins._format import paths
from models import tiny
from test_session_identity import expect, warm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and uses names that are not UTF-8")


def load(path, **options):
    return kvplugins.Session.load(path, tiny("llama"), **options)


@pytest.mark.parametrize("name", ["~draft", os.fsdecode(b"caf\xe9/session"), b"caf\xe9/\xe9", "n" * 255])
def test_odd_names_work(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir(b"caf\xe9")
    warm(tiny("llama")).save(name)
    assert os.path.isfile(name)
    expect(load(name), tiny("llama"), 16, reused=12)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("loop", "symbolic links"),
        ("loop/session", "symbolic links"),
        ("a\0b", "NUL"),
        ("\ud800", "cannot name"),
        ("n" * 300, "too long"),
        ("", "not a regular file"),
        ("pipe", "not a regular file"),
        (None, "not NoneType"),
        (3, "not int"),
    ],
)
def test_bad_paths_get_their_cause(name, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink("loop", "loop")
    os.mkfifo("pipe")
    session = warm(tiny("llama"))
    for action in (session.save, load):
        with pytest.raises(kvplugins.KVPluginsError, match=cause):
            action(name)
    assert sorted(os.listdir()) == ["loop", "pipe"]
    expect(session, tiny("llama"), 16, reused=12)


def test_an_unreadable_file(tmp_path):
    warm(tiny("llama")).save(path := tmp_path / "session")
    path.chmod(0)
    if os.access(path, os.R_OK):
        pytest.skip("this user may read any file")
    with pytest.raises(kvplugins.KVPluginsError, match="Permission denied"):
        load(path)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_save_removes_the_drafts_of_killed_savers_but_not_of_live_ones(tmp_path):
    for _ in range(3):
        if not (child := os.fork()):
            try:
                with paths.replacing(tmp_path / "killed") as draft:
                    draft.write_bytes(b"half")
                    os.kill(os.getpid(), signal.SIGKILL)
            finally:
                os._exit(1)
        os.waitpid(child, 0)
        assert len(os.listdir(tmp_path)) == 1
    with paths.replacing(tmp_path / "slow") as draft:
        draft.write_bytes(b"whole")
        warm(tiny("llama")).save(tmp_path / "session")
    assert sorted(os.listdir(tmp_path)) == ["session", "slow"] and (tmp_path / "slow").read_bytes() == b"whole"


@pytest.mark.parametrize("as_override", [False, True])
def test_the_folder_that_a_file_names(as_override, tmp_path, monkeypatch):
    named, chosen, default, path = (tmp_path / name for name in ("named", "chosen", "default", "session"))
    named.mkdir(), chosen.mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(default))
    spec = f"offloaded(directory={str(named)!r})"
    session = kvplugins.Session(tiny("llama"), **({"layers": {0: spec}} if as_override else {"spec": spec}))
    expect(session, tiny("llama"), 12, reused=0)
    session.save(path)

    with pytest.warns(UserWarning, match="named', which the file names"):
        assert load(path).plan == session.plan
    named.rmdir()
    assert load(path, directory=chosen).plan.layers[0].placement.directory == str(chosen) and not default.exists()
    with pytest.warns(UserWarning, match="is gone.*default place"):
        loaded = load(path)
    expect(loaded, tiny("llama"), 16, reused=12)
    assert loaded.disk_nbytes and default.exists() and not named.exists()
