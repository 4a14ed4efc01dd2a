"""kvrig: a testbed for disaggregated LLM serving."""
