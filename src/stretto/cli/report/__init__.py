"""`stretto report`: one HTML page of curves and settings. Nothing here needs torch."""
