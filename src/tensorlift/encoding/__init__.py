"""`Encoder`: from texts to tokens, and from an engine's rows to embeddings, scores and logits."""
