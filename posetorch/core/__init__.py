"""What every layer uses: errors, limits, records, cached constants and solves."""
