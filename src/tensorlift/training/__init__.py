"""Fine-tuning, on one rank or with the experts spread over many."""
