"""Reading, copying and moving tensors and models of any layout. Nothing here knows of training."""
