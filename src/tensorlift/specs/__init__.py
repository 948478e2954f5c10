"""What a model computes, as typed and serialisable values."""
