"""The ways in which the towers' work is combined into one model."""
