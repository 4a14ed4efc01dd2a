"""The client's side: arrivals, routing and faults. No I/O."""
