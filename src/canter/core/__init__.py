"""What every other package stands on. Import from its modules: this one loads nothing."""
