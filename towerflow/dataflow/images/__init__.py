"""Decoding the bytes of an image file into upright, three-channel uint8 pixels."""
