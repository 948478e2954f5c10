"""The files of a compiled model."""

PROGRAM = "program.json"
IMAGE = "image.json"
SOURCE = "kernels.ll"
CODE = "kernels.o"
DESCRIPTIONS = "kernels.msgpack"  # a GPU's, in place of those two
WEIGHTS = "weights.bin"
