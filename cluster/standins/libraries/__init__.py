"""The transfer libraries and stores that connectors call."""
