"""Training convolutions in the channels_last memory format, wherever that gives the plain result."""
