"""Side networks, which train on the frozen backbone's features."""
