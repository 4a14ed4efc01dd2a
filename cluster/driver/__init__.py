"""The client's side: arrivals, routing and which faults each request gets. No I/O."""
