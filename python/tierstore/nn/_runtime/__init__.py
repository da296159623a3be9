"""Leases around the calls of any module. It knows PyTorch, and no library built on it."""
