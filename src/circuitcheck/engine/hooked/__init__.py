"""The hooked run: the model's own forward pass under TransformerLens's hooks, for every architecture."""
