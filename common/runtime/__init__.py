"""The backend protocol, devices, the distributed context and batched inference."""
