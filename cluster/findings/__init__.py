"""What a failure is called, how bad it is, and whether kvrig ships it already."""
