"""From the bytes of an image file to upright, three-channel uint8 pixels."""
