"""How a model writes reasoning and tool calls: learnt from its chat template, then parsed and enforced."""

from tensorlift.decoding.formats.learning import learn
from tensorlift.decoding.formats.reply_format import ReplyFormat
from tensorlift.decoding.formats.syntax import Tool, json_calls

__all__ = ["ReplyFormat", "Tool", "json_calls", "learn"]
