"""Calls on several ranks: on DTensors, and on the plain tensors of SyncBatchNorm."""
