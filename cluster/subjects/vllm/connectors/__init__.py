"""One file and one `ShippedHarness` for each connector. A new file here needs no other change."""
