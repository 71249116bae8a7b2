"""Finding, checking, loading and exporting models, and the attention that generation and training share."""
