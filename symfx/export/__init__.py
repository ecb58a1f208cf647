"""Trained models for other tools: integer codes with test vectors, and ONNX."""

from symfx.export.codes import export_codes
from symfx.export.graphs import export_onnx

__all__ = ["export_codes", "export_onnx"]
