import io
import sys

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

import tensorlift
from tensorlift.cli.asking import Asker
from tensorlift.cli.chat import Chat
from tensorlift.cli.reply_view import ReplyView
from tensorlift.decoding.parts import Part

CONTEXT, MAX_TOKENS = 200, 8


@pytest.fixture(scope="module")
def model(folder):
    loaded = tensorlift.load(folder, threads=1)
    loaded.context = CONTEXT  # The argument would need a build of its own.
    return loaded


@pytest.fixture
def chat(model, monkeypatch, capsys):
    """Types the keys, and returns each prompt with its reply, and the notices."""

    def run(keys, system=None):
        turns = []

        def reply(prompt):
            turns.append((prompt, model.generate(prompt, MAX_TOKENS)))
            return turns[-1][1]

        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
            keyboard.send_text(keys + "\x04")
            Chat(Asker(model, {"max_tokens": MAX_TOKENS}, system), reply).run()
        return turns, capsys.readouterr().err

    return run


def said(turns):
    return [[x["content"] for x in prompt if x["role"] != "assistant"] for prompt, _ in turns]


def test_commands(chat):
    keys = "/help\rone\r/system Rhyme.\r/system\rtwo\r/clear\rthree\r/system none\r/usr/bin\r/nope\r /bye\r/bye\rlost\r"
    turns, notices = chat(keys)
    assert said(turns) == [
        ["one"],
        ["Rhyme.", "one", "two"],
        ["Rhyme.", "three"],
        ["three", "/usr/bin"],
        ["three", "/usr/bin", " /bye"],
    ]
    assert turns[1][0][2] == turns[0][1].message
    assert "Alt-Enter" in notices and "\nRhyme.\n" in notices and "no command /nope" in notices


def test_several_lines_are_one_message(chat):
    alt_enter, pasted, quoted = "a\x1b\rb\r", "\x1b[200~c\r\nd\x1b[201~\r", '"""e\r\r/bye\r"""\r'
    turns, notices = chat(alt_enter + pasted + '"""dropped\r\x03' + quoted)
    assert said(turns)[-1] == ["a\nb", "c\nd", "e\n\n/bye"] and "(dropped)" in notices


def test_the_oldest_turns_go_when_the_context_fills(chat, model):
    texts = [f"message {n}" for n in range(20)]
    turns, notices = chat("\r".join([*texts[:-1], "1" * 2 * CONTEXT, texts[-1], ""]), system="Rhyme.")
    for index, (system, *kept) in enumerate(said(turns)):
        assert system == "Rhyme." and kept == texts[index + 1 - len(kept) : index + 1]
        assert len(kept) >= min(index + 1, 3)
    assert len(turns) == len(texts) and max(x.timings.prompt_tokens for _, x in turns) <= CONTEXT - MAX_TOKENS
    assert 1 < notices.count("are forgotten") < 8 and notices.count("error: the prompt has") == 1


@pytest.mark.parametrize("has_blocks", [False, True])
def test_thinking_is_dimmed_and_text_cannot_drive_the_terminal(model, monkeypatch, has_blocks):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setenv("TERM", "xterm")
    with ReplyView(model.tokenizer) as view:
        if has_blocks:
            view.show_block([None, 100])
        view.write(Part("reasoning", "[red]hm[/] :smile:"))
        view.write(Part("content", "[/bold]\x1b]0;title\x07 " + "long " * 60))
        view.write(Part("call", "weather"))
        view.write(Part("arguments", '{"city": "Oslo"}'))
    shown = screen.getvalue()
    assert "\x1b[2m[red]hm[/] :smile:\x1b[0m\n" in shown and "[/bold]\ufffd]0;title\ufffd long" in shown
    assert shown.endswith('\x1b[1mweather \x1b[0m{"city": "Oslo"}') and "\x1b]" not in shown
