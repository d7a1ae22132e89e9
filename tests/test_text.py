"""What `read_text` makes of the files that people give to the commands."""

import pytest

from kvplugins import KVPluginsError
from kvplugins._tools.text import read_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_stray_nul_is_named_with_its_line(tmp_path, newline):
    lines = ["The ferry leaves at nine.", "It returns at five.", "Tickets are sold on board.\0", "Dogs go free."]
    (tmp_path / "text").write_bytes(newline.join(lines).encode())
    with pytest.raises(KVPluginsError, match="NUL character in line 3"):
        read_text(tmp_path / "text")


def test_spaces_and_accents_stay_as_they_are_since_the_model_sees_them(tmp_path):
    text = "Cafe\u0301\u00a0au lait \n   \n\n"
    (tmp_path / "text").write_bytes(text.encode())
    assert read_text(tmp_path / "text") == text
