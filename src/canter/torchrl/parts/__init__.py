"""What exists only for TorchRL's sake: its helpers, and canter's classes with TorchRL's habits."""
