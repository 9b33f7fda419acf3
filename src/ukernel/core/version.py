"""The version, here so that it is known without installed metadata. The build reads it too."""

__version__ = "0.4.0"
