"""The files of a compiled model, by the stage that writes them. `weights.store` names the packed matrices' own."""

PROGRAM, TABLES = "program.json", "tables.bin"
SOURCE, CODE = "kernels.ll", "kernels.o"
DESCRIPTIONS = "kernels.msgpack"  # a GPU's, in place of those two
IMAGE, VECTORS = "image.json", "vectors.bin"
STATE_LAYOUT = "state_layout.json"  # beside the image: what new weights are checked against
