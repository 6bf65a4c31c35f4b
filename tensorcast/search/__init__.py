"""Searches for the mix of quantization schemes that is fastest or smallest within a limit on quality."""
