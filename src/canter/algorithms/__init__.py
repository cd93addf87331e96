"""The algorithms behind `canter train`, one file each. They are used through the front door."""
