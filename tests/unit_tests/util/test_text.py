from pathlib import Path

import pytest

from forge.util.text import decode, printable


def test_printable_spells_out_what_a_terminal_would_act_on():
    assert printable("a\x1b[2J\x9b\r\x07\u202e\ud800") == r"a\x1b[2J\x9b\r\x07\u202e\ud800"
    assert printable("naïve 数\t😀\n") == "naïve 数\t😀\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *(
            ("prompt\nCafé €5", e)
            for e in ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
        ),
        ("prompt\nCafé costs €5, größer als “zwei”", "cp1252"),
        ("prompt\nСколько будет два плюс два? Ответ запишите числом.\nКакая река самая длинная?", "cp1251"),  # noqa: RUF001
        ("prompt\n二たす二はいくつですか。数字で答えてください。\n日本の首都はどこですか。", "shift_jis"),
    ],
)
def test_encodings_are_detected_and_guesses_are_reported(text, encoding, caplog):
    data = text.encode(encoding)
    assert decode(data, Path("rows.csv")) == text
    assert ("rows.csv is not UTF-8" in caplog.text) == (not encoding.startswith("utf"))


@pytest.mark.parametrize(
    "text", ['<meta charset="iso-8859-1"> é', "a,b\n" * 100_000 + "é", "1+AGk-2 ~{a~}", ""], ids=len
)
def test_utf8_is_never_taken_for_anything_else(text, caplog):
    assert decode(text.encode(), Path("rows.csv")) == text and not caplog.text
