import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlift.decoding.detokenizer import Detokenizer
from tensorlift.decoding.stop_strings import StopStrings

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
TEXT = st.text("abc é\n日本🙂\ufffd\xad\x7f", max_size=20)


def stream(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer, ids[0])
    return [detokenizer.push(token_id) for token_id in ids[1:]]


@pytest.fixture(scope="module", params=["byte_level", "byte_fallback"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


@seeded
@given(text=TEXT)
def test_pieces_continue_the_prompt(tokenizer, text):
    ids = tokenizer.encode("a" + text)
    assert tokenizer.decode(ids[:1]) + "".join(stream(tokenizer, ids)) == "a" + text


@seeded
@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 50000), max_size=20))
def test_arbitrary_tokens_decode_as_they_do_at_once(byte_level, ids):
    letter = byte_level.encode("a")
    assert "".join(stream(byte_level, letter + ids + letter)) == byte_level.decode(ids + letter)


def test_a_space_survives_a_prompt_that_ends_in_a_byte(byte_fallback):
    assert stream(byte_fallback, byte_fallback.encode("日 ab")[-2:]) == [" ab"]


def test_invalid_bytes_do_not_pile_up(byte_fallback):
    assert stream(byte_fallback, [0x41, 0xC3, 0xA9, 0xFF, 0xFF, 0x41]) == ["", "é", "\ufffd", "\ufffd", "A"]


@seeded
@given(st.lists(st.text("ab", max_size=4), max_size=8), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_text_is_cut_at_the_first_completed_stop_string(pieces, stops):
    text = "".join(pieces)
    cuts = [
        end - len(s) for end in range(len(text) + 1) for s in sorted(stops, key=len)[::-1] if text[:end].endswith(s)
    ]
    matcher = StopStrings(stops)
    shown = "".join(matcher.push(piece) for piece in pieces if not matcher.found)
    assert bool(matcher.found) == bool(cuts)
    assert shown + matcher.held == (text[: cuts[0]] if cuts else text)


def test_only_a_possible_start_is_held_back():
    matcher = StopStrings("END")
    assert [matcher.push(piece) for piece in ("an E", "N", "ERGY E", "ND.")] == ["an ", "", "ENERGY ", ""]
