"""Training that stays on a device, for simulators that take and give tensors there."""
