"""`supervise`: a training step that watches its run, keeps the evidence and rolls back."""
