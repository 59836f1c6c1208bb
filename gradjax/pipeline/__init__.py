"""The wrappers. Each adds a stage to one pipeline, whose update is in `pipeline.py`."""
