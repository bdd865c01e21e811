"""The worker protocol's messages, which the build generates."""
