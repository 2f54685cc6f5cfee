"""The ranks of a job: launch detection, Accelerate, collectives, ZeRO, the watchdog and signals."""

import logging

# Set here, as DeepSpeed logs while it is imported. A filter, as DeepSpeed also resets its logger's level.
logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
