"""Fine-tune a text model on little memory."""

__version__ = "0.8.2"
