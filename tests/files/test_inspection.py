import json
import subprocess
import sys

import PIL.Image
import pytest

from loadtest.cli.inspect import main
from servers.errors import SetupError

TRACE = "Monday\ntime_s,input_tokens,output_tokens\n14,30,3\n10,10,1\n10.5,20,2\n"


def test_a_trace_is_summarised(save, capsys):
    assert main([save(TRACE)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "layout trace (CSV) rows 3 duration 4.000 s" in text
    assert "0.5 requests/s on average, 2 in the busiest second" in text
    assert "input tokens min 10 mean 20.0 p50 20" in text


def test_jsonl_is_in_time_order_with_warnings_apart(save, capsys):
    main([save(TRACE), "--jsonl"])
    out, err = capsys.readouterr()
    assert [json.loads(line) for line in out.splitlines()] == [
        {"at_s": at_s, "input_tokens": 10 * n, "output_tokens": n}
        for n, at_s in enumerate([0, 0.5, 4], 1)
    ]
    assert "skipped" in err


def test_jsonl_gives_prompts_as_messages(save, capsys):
    main(["--jsonl", save("prompt,label\nनमस्ते,hi\n")])
    assert json.loads(capsys.readouterr().out) == {
        "messages": [{"role": "user", "content": "नमस्ते"}],
        "label": "hi",
    }


def test_images_are_counted_and_labels_cannot_drive_the_terminal(save, tmp_path, capsys):
    PIL.Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    main([save("path,label\na.png,\x1b[31mcat\nb.png,dog\n")])
    out = capsys.readouterr().out
    assert "1 usable, 1 unreadable" in out
    assert r"\x1b[31mcat (1)" in out


@pytest.mark.parametrize(
    ("text", "cause"),
    [("time,input_tokens\n1,2\n", "no output column"), (TRACE.split("\n")[1], "no rows")],
)
def test_an_incomplete_trace_is_not_taken_for_prompts(save, text, cause):
    with pytest.raises(SetupError, match=cause):
        main([save(text)])


def test_a_closed_pipe_is_quiet(save):
    path = save("time_s,input_tokens,output_tokens\n" + "0,1,1\n1,1,1\n" * 10_000)
    code = "import sys; from loadtest.cli.inspect import main; sys.exit(main(sys.argv[1:]))"
    command = [sys.executable, "-c", code, path, "--jsonl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
