"""TCP ports, HTTP and ZeroMQ."""
