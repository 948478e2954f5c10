"""The files of a compiled model."""

PROGRAM = "program.json"
IMAGE = "image.json"
SOURCE = "kernels.ll"
CODE = "kernels.o"
WEIGHTS = "weights.bin"
