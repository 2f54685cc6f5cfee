"""Result tables and the HTML report, generated from stored runs. Imports neither torch nor the training code."""
