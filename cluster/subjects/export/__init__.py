"""What the exports of all engines share: the recorder, the test's script, and pasting its source together."""
