"""The chat in a terminal."""

import re
import sys
from bisect import bisect_left
from collections.abc import Callable
from itertools import chain

from tensorlift.cli.asking import Asker
from tensorlift.decoding.completion import Completion
from tensorlift.decoding.options import Options
from tensorlift.decoding.tokenizer import Message
from tensorlift.errors import BadValueError, PromptTooLongError, TensorliftError
from tensorlift.model import Prompt

_HELP = '''\
/clear         Forget the turns so far. The system message stays.
/system TEXT   Set the system message. /system shows it, and /system none removes it.
/bye           Leave, as Ctrl-D does.
/help          Show this.
For several lines, paste them, press Alt-Enter, or put """ before the first and after the last.
Ctrl-C drops a turn. To send a message that looks like a command, put a space before it.'''
_COMMAND = re.compile(r"/(\w+|\?)(?:\s+(.*))?", re.DOTALL)
_QUOTES = '"""'
# Once a turn has gone, the whole chat is computed again. So more go than must, and the next turns are quick.
_SHARE_KEPT = 0.75

ReadLine = Callable[[str], str]


class Chat:
    def __init__(self, asker: Asker, reply: Callable[[Prompt], Completion]) -> None:
        self._asker, self._reply = asker, reply
        self._turns: list[tuple[Message, Message]] = []  # a user's message and its reply

    def run(self) -> None:
        read_line = _line_editor() if sys.stdout.isatty() else input
        _tell("/help lists the commands. Ctrl-C drops a turn, and Ctrl-D leaves.")
        while True:
            try:
                self._take(read_line("> "), read_line)
            except EOFError:
                return _tell("")
            except KeyboardInterrupt:
                _tell("\n(dropped)")
            except TensorliftError as error:
                _tell(f"error: {error}")

    def _take(self, line: str, read_line: ReadLine) -> None:
        command = _COMMAND.fullmatch(line)
        name, rest = command.groups("") if command else (None, line)
        text = _whole_message(rest, read_line)
        match name:
            case None:
                self._send(text)
            case "help" | "?":
                _tell(_HELP)
            case "bye" | "exit" | "quit":
                raise EOFError
            case "clear":
                self._turns = []
                _tell("The chat is cleared.")
            case "system":
                self._system(text.strip())
            case _:
                raise BadValueError(f"there is no command /{name}. See /help")

    def _system(self, text: str) -> None:
        if self._asker.is_raw:
            raise BadValueError("/system needs the model's chat template")
        if not text:
            return _tell(self._asker.system or "There is no system message.")
        changed = self._asker._replace(system=None if text == "none" else text)
        changed.model.stream(changed.prompt("Hello"), **changed.options)  # One that is refused would end every turn.
        self._asker = changed
        _tell(f"The system message is {'removed' if changed.system is None else 'set'}.")

    def _send(self, text: str) -> None:
        """A turn that fails or is dropped changes nothing."""
        if not text.strip():
            return
        if self._asker.is_raw:
            self._reply(text)
            return
        message = {"role": "user", "content": text}
        if gone := self._turns_to_forget(message):
            _tell(f"The context is full, so the oldest {'turn is' if gone == 1 else f'{gone} turns are'} forgotten.")
        completion = self._reply(self._messages(gone, message))
        self._turns = [*self._turns[gone:], (message, completion.message)]

    def _messages(self, gone: int, last: Message) -> list[Message]:
        return [*self._asker.opening, *chain.from_iterable(self._turns[gone:]), last]

    def _turns_to_forget(self, message: Message) -> int:
        """So that the longest reply fits, or one of half the context if that is less."""
        model, options = self._asker.model, Options.of(**self._asker.options)
        most = model.context - min(options.max_tokens, model.context // 2)

        def tokens(gone: int) -> int:
            return len(model.request(self._messages(gone, message), options).ids)

        def fits(gone: int, limit: float) -> bool:
            try:
                return tokens(gone) <= limit
            except PromptTooLongError:
                return False

        if fits(0, most):
            return 0
        tokens(gone=len(self._turns))  # Raises if forgetting would not help.
        needed = bisect_left(range(len(self._turns)), True, key=lambda gone: fits(gone, most))
        # The latest turn never goes just to save time.
        spare = range(needed, len(self._turns) - 1)
        return needed + bisect_left(spare, True, key=lambda gone: fits(gone, _SHARE_KEPT * most))


def _whole_message(first: str, read_line: ReadLine) -> str:
    """Text that opens with three quotes goes on to the line that ends with three."""
    if not first.startswith(_QUOTES):
        return first
    lines = [first.removeprefix(_QUOTES)]
    if _QUOTES in lines[0].rstrip().removesuffix(_QUOTES):  # The quotes are the text's own, as in a pasted docstring.
        return first
    while not lines[-1].rstrip().endswith(_QUOTES):
        lines.append(read_line(". "))
    return "\n".join(lines).rstrip().removesuffix(_QUOTES).strip("\n")


def _line_editor() -> ReadLine:
    # Imported here, so that a single reply does not wait for it.
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(key_bindings=keys, prompt_continuation=". ", enable_suspend=True)
    return session.prompt


def _tell(text: str) -> None:
    print(text, file=sys.stderr)
