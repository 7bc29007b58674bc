import gzip

import pytest

from harmony_guard.errors import CommandError
from harmony_guard.files import printable, read_lines

TEXT = "Nine… 🫙 jars\ncafé 棚\n"


def read_text(path):
    return "".join(line for _, line in read_lines(path))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_is_read_however_it_was_saved(tmp_path, encoding, bom, newline):
    for text in (TEXT, TEXT * 2000):
        (tmp_path / "f").write_bytes((bom + text.replace("\n", newline)).encode(encoding))
        assert read_text(tmp_path / "f") == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("ok\ncafé\n".encode("cp1252"), "line 2: not valid UTF-8"),
        pytest.param(b"ok\r\n" * 9999 + b"\xe9!", "line 10000: not valid UTF-8", id="far down"),
        (TEXT.encode("utf-16")[:-1], "line 2: not valid UTF-16"),
        (gzip.compress(b"text", mtime=0), "uncompressed"),
        (None, "No such file"),
    ],
)
def test_the_error_names_the_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "f").write_bytes(content)
    with pytest.raises(CommandError, match=cause):
        read_text(tmp_path / "f")


def test_nothing_can_steer_a_terminal():
    assert printable("\x1b[2J\x9b\r\u202e\udc80 棚🫙\n") == r"\x1b[2J\x9b\r\u202e\udc80 棚🫙\n"
    assert printable("a\n\tb", keep="\n") == "a\n\\tb"
