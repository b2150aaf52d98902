"""The run as a whole: its history, its spikes, its divergence, and the way back."""
