import io

from harmony_guard.cli import main


def test_a_grammar_is_utf8_in_any_locale(tmp_path, monkeypatch):
    (tmp_path / "tools").write_text('[{"name": "größe"}]', encoding="utf-8")
    written = io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written, encoding="cp1252"))
    assert main(["grammar", "--tools", str(tmp_path / "tools")]) == 0
    assert "functions.größe" in written.getvalue().decode()
