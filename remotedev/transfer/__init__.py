"""Uploads, downloads and copies between workers."""
