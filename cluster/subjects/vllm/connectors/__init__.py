"""One file and one `Harness` for each connector. A new file here needs no other change."""
