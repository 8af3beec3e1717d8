"""Which models exist: configs, format inspection and downloads."""
