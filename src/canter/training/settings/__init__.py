"""The settings that algorithms share. Each is a flag of `canter train`."""
