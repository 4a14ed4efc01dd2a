"""The live runtime: Ray actors on real tensors."""
