"""The paged torch model, its loader and the plain reference."""
