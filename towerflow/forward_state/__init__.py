"""What `forward` keeps from step to step besides buffers: attributes, metrics, and parameters that it moves."""
