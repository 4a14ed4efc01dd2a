"""The OpenAI API, in front of the same driver that `kvrig run` uses."""
