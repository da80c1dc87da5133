"""The chief's side of the work that all devices share: feeding them, validating, and collecting their scalars."""
