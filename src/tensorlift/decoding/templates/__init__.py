"""From a chat, with its tools and arguments, to a prompt's ids, through the checkpoint's chat template."""
