"""The files of a compiled model."""

PROGRAM = "program.json"
IMAGE = "image.json"
NOTICE = "notice.txt"  # what every load says about the checkpoint, if anything
SOURCE = "kernels.ll"
CODE = "kernels.o"
DESCRIPTIONS = "kernels.msgpack"  # a GPU's, in place of those two
WEIGHTS = "weights.bin"
