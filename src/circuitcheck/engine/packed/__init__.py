"""The packed run: our own forward pass on the model's weights, for the common families."""
