"""The lock on torch's global generators. This module doesn't import torch."""

import threading

# A job holds it throughout. Building a network in another thread would otherwise change the job's dropout masks.
generator_lock = threading.RLock()
