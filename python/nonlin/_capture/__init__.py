"""`capture`: a function's ops are traced, simplified, given memory and replayed natively."""
