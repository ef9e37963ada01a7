"""Readers for saved predictions. They do not import torch."""
