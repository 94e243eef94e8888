"""Measurements in regions: zone occupancy, and the events of tracks at lines and zones."""
