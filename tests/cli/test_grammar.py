import io

from harmony_guard.cli import main


def test_a_grammar_is_utf8_in_any_locale(tmp_path, monkeypatch):
    (tmp_path / "tools").write_text('[{"name": "größe"}]', encoding="utf-8")
    written = io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written, encoding="cp1252"))
    assert main(["grammar", "--tools", str(tmp_path / "tools")]) == 0
    assert "functions.größe" in written.getvalue().decode()


def test_it_warns_beside_an_xgrammar_that_could_not_run_the_export(monkeypatch, capsys):
    monkeypatch.setattr("harmony_guard.cli.grammar.metadata.version", lambda _: "0.2.8")
    assert main(["grammar"]) == 0
    assert "needs xgrammar 0.2.9 for this grammar; 0.2.8" in capsys.readouterr().err
