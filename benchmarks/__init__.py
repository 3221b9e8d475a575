"""Fusewright beside ONNX Runtime and OpenVINO, on real models: python -m benchmarks --help"""
