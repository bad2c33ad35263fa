"""What is stored or returned: calibrations, measurement tables and results."""
