"""Time zones and strptime formats, which both the settings and the data need."""
