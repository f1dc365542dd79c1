from regraft.terminal import format_table, noting, printable, progress, say


def test_control_characters_are_spelled_out_and_text_is_kept():
    assert printable("a\x1b[2J\r\x9b\u202eb\té\n") == "a\\x1b[2J\\r\\x9b\\u202eb\té\n"


def test_markup_stays_text(capsys):
    say("[red]:smile:[/]")
    with progress("[bold]fit", 10, "tokens") as bar:
        bar.advance(10, note="loss [1]")
    first, second = capsys.readouterr().err.splitlines()
    assert first == "[red]:smile:[/]"
    assert second.startswith("[bold]fit: 10/10 tokens") and "loss [1]" in second


def test_a_log_guesses_the_time_left_only_once_the_work_is_under_way(capsys, monkeypatch):
    now = [0]
    monkeypatch.setattr("regraft.terminal.time.monotonic", lambda: now[0])
    with progress("Writing", 10_000, "tokens") as bar:
        for now[0], done in (60, 1), (120, 2500), (180, 10_000):
            bar.reach(done)
    first, second, last, _ = capsys.readouterr().err.splitlines()
    assert second.endswith("0:06:00 left") and "left" not in first + last


def test_the_pace_stands_still_while_work_goes_on_after_the_last_unit(capsys, monkeypatch):
    now = [0]
    monkeypatch.setattr("regraft.terminal.time.monotonic", lambda: now[0])
    with progress("Asking", 6000, "tokens read") as bar:
        for now[0], amount in (60, 6000), (600, 0):
            bar.advance(amount, "half answered")
        bar.show_part("writing")
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 3 and all("100/s, half answered" in line for line in lines) and "answered, writing" in lines[2]


def test_one_long_unit_of_work_shows_its_parts(capsys, monkeypatch):
    monkeypatch.setattr("regraft.terminal._SECONDS_BETWEEN_LOG_LINES", -1)
    with progress("Measuring", 1, "layouts"):
        assert list(noting("ab", "text")) == ["a", "b"]
    assert list(noting("c", "text")) == ["c"]
    first, second, *later = capsys.readouterr().err.splitlines()
    assert first.endswith("text 1 of 2") and second.endswith("text 2 of 2") and "text" not in "".join(later)


def test_only_the_first_rank_speaks(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    say("hello")
    assert capsys.readouterr().err == ""


def test_a_table_keeps_its_cells_as_text_whatever_the_terminal(monkeypatch):
    for name, value in {"COLUMNS": "10", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    long = "word " * 60 + "end"
    rows = [["name", "size", "note"], ["[red]:smile:", "1", long], ["表\x1b", "1,000", "two\nlines"], ["short"]]
    assert format_table(rows, right=[1]).splitlines() == [
        "name           size  note",
        f"[red]:smile:      1  {long}",
        "表\\x1b        1,000  two",
        "                     lines",
        "short",
    ]
