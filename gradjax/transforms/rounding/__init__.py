"""Training 16-bit parameters, whose small updates would be rounded away."""
