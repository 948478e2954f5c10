"""From text to tokens and back: templates, sampling, decoders and their scheduler."""
