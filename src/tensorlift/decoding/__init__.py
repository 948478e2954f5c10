"""From text to tokens and back: templates, sampling and streaming."""
