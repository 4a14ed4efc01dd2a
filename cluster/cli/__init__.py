"""The kvrig command, one file per subcommand."""
