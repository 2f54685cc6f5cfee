"""Methods whose forward and backward passes run through the backbone."""
