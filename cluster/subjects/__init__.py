"""Other projects' schedulers, put under test."""
