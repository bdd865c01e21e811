"""Every use of Lightning's private classes and attributes is in this package."""
