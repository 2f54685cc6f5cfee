"""Fine-tuning methods: the protocol, the registry, side networks, and methods that run the backbone."""
