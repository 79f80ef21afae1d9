"""The model file: from bytes to a checked model, and back."""
