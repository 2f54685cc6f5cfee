"""Backbones: their files, weight formats, layers and forward passes."""
